// How the scale warps fill a tile of fine-grained scales. fine.cuh describes the tile.
//
// A warp fetches whole scale fragments, of 16 lines by 8 chunks, and all of its fragments are on
// their way at once. There are three ways to fetch them, by what the scales' layout allows.
#pragma once

#include "sm90/mainloop/scales/layout.h"
#include "sm90/part.cuh"

namespace mirgemm::sm90 {

inline constexpr int kLaneLines = kScaleFragmentRows * kScaleFragmentChunks / ptx::kWarpSize;

// This lane's i-th line in a group of 16.
__device__ inline uint32_t line_of(uint32_t group, int i) {
  return group * kScaleFragmentRows + ptx::lane_index() % 4 * 2 + i / 2 % 2 +
         i % 2 * (kScaleFragmentRows / 2);
}

// A scale at a time, from any layout. A warp takes all fragments of a group of lines, as they share
// most of their address arithmetic.
template <typename Scales, int kWarps, int kGroups, int kLineRows>
class ScalarFetch {
 public:
  __device__ ScalarFetch(const gpu::ScaleReader& scales, uint32_t first_row, uint32_t first_k,
                         uint32_t last_k, uint32_t warp)
      : scales_(scales), first_group_(warp * kOwnGroups) {
    if (first_group_ >= kGroups) return;
    uint32_t own_k = first_k + ptx::lane_index() / 4 * Scales::kChunkK;
    // Or each fragment's offset would be hoisted out of the loop, and the deepest tiles would
    // spill.
    if constexpr (kDepth == 4) own_k = ptx::pinned(own_k);
    raw_ = scales.fetch_each<kScales>(/*expert=*/0, [&](int i) {
      const int fragment = i / kLaneLines;
      const uint32_t line = line_of(min(first_group_ + fragment / kDepth, kGroups - 1), i);
      const uint32_t k = own_k + fragment % kDepth * kScaleFragmentChunks * Scales::kChunkK;
      return gpu::Place{first_row + line * kLineRows, min(k, last_k)};
    });
  }

  // `groups` is the operand's part of a free scale tile.
  __device__ void store(float* groups) const {
    if (first_group_ >= kGroups) return;
    float values[kScales];
    scales_.decode(raw_, values);
    float4* first = reinterpret_cast<float4*>(groups) +
                    ptx::pinned(first_group_ * kDepth * ptx::kWarpSize + ptx::lane_index());
#pragma unroll
    for (int fragment = 0; fragment < kOwnGroups * kDepth; ++fragment) {
      if (first_group_ + fragment / kDepth >= kGroups) break;
      const float* own = values + fragment * kLaneLines;
      first[fragment * ptx::kWarpSize] = {own[0], own[1], own[2], own[3]};
    }
  }

 private:
  static constexpr int kDepth = Scales::kTileChunks / kScaleFragmentChunks;
  static constexpr int kOwnGroups = ceil_div(kGroups, kWarps);
  static constexpr int kScales = kOwnGroups * kDepth * kLaneLines;

  const gpu::ScaleReader& scales_;
  uint32_t first_group_;
  gpu::RawScales<kScales> raw_;
};

// For w, where one word holds all four scales of a line in a K step, and a tile has 8 steps. That
// takes a quarter of the loads, which matters to a short kernel.
template <typename Scales, int kWarps, StepWord kWord>
class WordFetch {
  using Shape = typename Scales::Shape;

 public:
  __device__ WordFetch(const gpu::ScaleReader& scales, uint32_t first_row, uint32_t first_k,
                       uint32_t last_k, uint32_t warp)
      : first_group_(warp * kOwnGroups) {
    if (first_group_ >= Scales::kWGroups) return;
    const uint32_t k =
        min(first_k + ptx::lane_index() / 4 * Shape::kK, last_k / Shape::kK * Shape::kK);
#pragma unroll
    for (int i = 0; i < kOwnGroups * kLaneLines; ++i) {
      const uint32_t group = min(first_group_ + i / kLaneLines, Scales::kWGroups - 1);
      words_[i] = scales.fetch_as<uint32_t>({first_row + line_of(group, i), k});
    }
  }

  __device__ void store(float* groups) const {
    const uint32_t lane = ptx::pinned(ptx::lane_index());
#pragma unroll
    for (int i = 0; i < kOwnGroups && first_group_ + i < Scales::kWGroups; ++i) {
#pragma unroll
      for (int chunk = 0; chunk < Scales::kChunks; ++chunk) {
        const auto value = [&](int line) { return decode(words_[i * kLaneLines + line], chunk); };
        const uint32_t place =
            (first_group_ + i) * Scales::kTileChunks + lane / 4 * Scales::kChunks + chunk;
        reinterpret_cast<float4*>(groups)[place * 4 + lane % 4] = {value(0), value(1), value(2),
                                                                   value(3)};
      }
    }
  }

 private:
  static constexpr int kOwnGroups = ceil_div(Scales::kWGroups, kWarps);

  __device__ static float decode(uint32_t word, int chunk) {
    return kWord == StepWord::one_f32 ? __uint_as_float(word)
                                      : decode_e8m0(word >> (8 * chunk) & 0xFF);
  }

  uint32_t first_group_;
  uint32_t words_[kOwnGroups * kLaneLines];
};

// For many rows of x, where a vector holds the float32 scales of four chunks. Each address takes
// integer multiplications, which compete with promotion, so fewer addresses speed up the mainloop.
template <typename Scales, int kWarps>
class VectorFetch {
 public:
  __device__ VectorFetch(const gpu::ScaleReader& scales, uint32_t first_row, uint32_t first_k,
                         uint32_t last_k, uint32_t warp)
      : first_group_(warp * kOwnGroups) {
    constexpr uint32_t kVectorK = kVectorChunks * Scales::kChunkK;
    if (first_group_ >= Scales::kXGroups) return;
#pragma unroll
    for (int fragment = 0; fragment < kOwnGroups * kDepth; ++fragment) {
      const uint32_t row =
          first_row + (first_group_ + fragment / kDepth) * kScaleFragmentRows + line();
      const uint32_t k =
          first_k + (fragment % kDepth * kScaleFragmentChunks + first_chunk()) * Scales::kChunkK;
      vectors_[fragment] = scales.fetch_as<float4>({row, min(k, last_k / kVectorK * kVectorK)});
    }
  }

  __device__ void store(float* groups) const {
    float* own = groups +
                 (first_group_ * Scales::kTileChunks + first_chunk()) * kScaleFragmentRows +
                 line() % (kScaleFragmentRows / 2) * 2 + line() / (kScaleFragmentRows / 2);
#pragma unroll
    for (int fragment = 0; fragment < kOwnGroups * kDepth;
         ++fragment, own += kScaleFragmentChunks * kScaleFragmentRows) {
      if (first_group_ + fragment / kDepth >= Scales::kXGroups) break;
      const float values[]{vectors_[fragment].x, vectors_[fragment].y, vectors_[fragment].z,
                           vectors_[fragment].w};
#pragma unroll
      for (int chunk = 0; chunk < kVectorChunks; ++chunk)
        own[chunk * kScaleFragmentRows] = values[chunk];
    }
  }

 private:
  static constexpr int kDepth = Scales::kTileChunks / kScaleFragmentChunks;
  static constexpr int kOwnGroups = ceil_div(Scales::kXGroups, kWarps);
  static constexpr int kVectorChunks = kVectorBytes / sizeof(float);

  // This lane's, in a fragment.
  __device__ static uint32_t line() { return ptx::lane_index() / 2; }
  __device__ static uint32_t first_chunk() { return ptx::lane_index() % 2 * kVectorChunks; }

  uint32_t first_group_;
  float4 vectors_[kOwnGroups * kDepth];
};

template <typename Scales, int kThreads>
class FineScaleLoader {
  using Shape = typename Scales::Shape;
  static constexpr int kWarps = kThreads / ptx::kWarpSize;

 public:
  // The first two scale tiles of w go to L2, as the first weights do.
  __device__ static void prefetch(const Params& params, const WorkTile& tile, uint32_t thread) {
    constexpr uint32_t kTileK = Scales::kTileSteps * Shape::kK;
    const uint32_t steps = min(tile.k_steps(), 2 * Scales::kTileSteps);
    const uint32_t end = min((tile.k_begin + steps) * Shape::kK, params.k);
#pragma unroll 1
    for (uint32_t line = thread; line < Scales::kSegments; line += kThreads) {
#pragma unroll 1
      for (uint32_t k = tile.k_begin * Shape::kK; k < end; k += kTileK) {
        params.weights[0].scales.loop.prefetch({tile.col + line * Scales::kSegmentRows, k});
      }
    }
  }

  __device__ FineScaleLoader(const Params& params, typename Scales::State& state, uint32_t thread)
      : params_(params),
        state_(state),
        pipeline_(state.barriers),
        warp_(ptx::uniform(thread / ptx::kWarpSize)) {}

  __device__ void load(const WorkTile& tile) {
#pragma unroll 1
    for (uint32_t step = 0; step < tile.k_steps(); step += Scales::kTileSteps) {
      load_scale_tile(tile, (tile.k_begin + step) * Shape::kK);
      pipeline_.producer_commit();
    }
  }

 private:
  // Waits for a free stage only once the scales are on their way.
  __device__ void load_scale_tile(const OutputTile& tile, uint32_t k) const {
    const gpu::ScaleReader& x_scales = params_.x_scales.loop;
    const gpu::ScaleReader& w_scales = params_.weights[0].scales.loop;
    const uint32_t last_k = params_.k - 1;
    // Addresses that were hoisted out of the loop would spill. The compiler does not move a
    // shuffle, which is what these are for, and those in the fetches' store().
    const uint32_t warp = Shape::kSwapAB ? warp_ : ptx::uniform(warp_);
    [[maybe_unused]] const uint32_t row = Shape::kSwapAB ? ptx::uniform(tile.row) : tile.row;
    const uint32_t col = Shape::kSwapAB ? ptx::uniform(tile.col) : tile.col;
    auto& groups = state_.tiles[pipeline_.stage()];
    const auto fill_x = [&](const auto& x) {
      pipeline_.producer_acquire();
      x.store(groups[Scales::kWGroups][0]);
    };
    const auto fill = [&](const auto& w) {
      // The last warp has the fewest groups of w, and so gets the first of x.
      [[maybe_unused]] const uint32_t x_warp = kWarps - 1 - warp;
      if constexpr (Scales::kXGroups == 0) {
        pipeline_.producer_acquire();
      } else if (!Shape::kSwapAB && params_.mainloop.x_has_vectors) {
        fill_x(VectorFetch<Scales, kWarps>(x_scales, row, k, last_k, x_warp));
      } else {
        fill_x(ScalarFetch<Scales, kWarps, Scales::kXGroups, 1>(x_scales, row, k, last_k, x_warp));
      }
      w.store(groups[0][0]);
    };
    if constexpr (Scales::kSegmentRows == 1 && Scales::kChunks == 4 && Scales::kTileSteps == 8) {
      using enum StepWord;
      if (params_.mainloop.w_step_word == four_e8m0) {
        return fill(WordFetch<Scales, kWarps, four_e8m0>(w_scales, col, k, last_k, warp));
      }
      if (params_.mainloop.w_step_word == one_f32) {
        return fill(WordFetch<Scales, kWarps, one_f32>(w_scales, col, k, last_k, warp));
      }
    }
    fill(ScalarFetch<Scales, kWarps, Scales::kWGroups, Scales::kSegmentRows>(w_scales, col, k,
                                                                             last_k, warp));
  }

  const Params& params_;
  typename Scales::State& state_;
  PipelineState<kScaleStages> pipeline_;
  uint32_t warp_;
};

}  // namespace mirgemm::sm90
