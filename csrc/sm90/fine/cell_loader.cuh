// How the scale warps fill a fine kernel's slabs, which hold a scale for each line and chunk.
//
// A line is a row of x or w, or several rows of w that share their scales. A chunk is the part of a
// K step for which they hold. A warp fetches one plate at a time: 16 lines by 8 chunks. Its lines
// lie in the order 0, 8, 1, 9 and so on, as a consumer thread needs lines i and i + 8 of wgmma's
// first operand, and 2j, 2j + 1 and those 8 further on of its second.
#pragma once

#include "sm90/tile_walk.cuh"

namespace mirgemm::sm90::fine {

inline constexpr int kLaneLines = kPlateLines * kPlateChunks / ptx::kWarpSize;

// This lane's i-th in a group of plates.
__device__ inline uint32_t line_of(uint32_t group, int i) {
  return group * kPlateLines + ptx::lane_index() % 4 * 2 + i / 2 % 2 + i % 2 * (kPlateLines / 2);
}

// The plates of one operand that a warp fetches for a slab. All are on their way at once. It takes
// whole groups, whose plates share most of the work on their addresses.
template <typename C, int kGroups, int kLineRows>
class Plates {
 public:
  __device__ Plates(const gpu::ScaleReader& scales, uint32_t first_row, uint32_t first_k,
                    uint32_t last_k, uint32_t warp)
      : scales_(scales), first_group_(warp * kOwnGroups) {
    if (first_group_ >= kGroups) return;
    cells_ = scales.fetch_each<kCells>(/*expert=*/0, [&](int i) {
      const int plate = i / kLaneLines;
      const uint32_t line = line_of(min(first_group_ + plate / kDepth, kGroups - 1), i);
      const uint32_t chunk = plate % kDepth * kPlateChunks + ptx::lane_index() / 4;
      return gpu::Place{first_row + line * kLineRows, min(first_k + chunk * C::kChunkK, last_k)};
    });
  }

  // `groups` are the operand's, in a free slot.
  __device__ void store(float* groups) const {
    if (first_group_ >= kGroups) return;
    float values[kCells];
    scales_.decode(cells_, values);
    float4* first = reinterpret_cast<float4*>(groups) + first_group_ * kDepth * ptx::kWarpSize;
#pragma unroll
    for (int plate = 0; plate < kOwnGroups * kDepth; ++plate) {
      if (first_group_ + plate / kDepth >= kGroups) break;
      const float* own = values + plate * kLaneLines;
      first[plate * ptx::kWarpSize + ptx::lane_index()] = {own[0], own[1], own[2], own[3]};
    }
  }

 private:
  static constexpr int kDepth = C::kSlabChunks / kPlateChunks;
  static constexpr int kOwnGroups = ceil_div(kGroups, C::kScaleWarps);
  static constexpr int kCells = kOwnGroups * kDepth * kLaneLines;

  const gpu::ScaleReader& scales_;
  uint32_t first_group_;
  gpu::RawScales<kCells> cells_;
};

// The same for a slab of 8 steps, where one word has all that a line of w needs in a step. A
// quarter of the loads will then do, which a short kernel would otherwise have to wait for.
template <typename C, StepWord kWord>
class StepPlates {
 public:
  __device__ StepPlates(const gpu::ScaleReader& scales, uint32_t first_row, uint32_t first_k,
                        uint32_t last_k, uint32_t warp)
      : first_group_(warp * kOwnGroups) {
    if (first_group_ >= C::kWGroups) return;
    const uint32_t k =
        min(first_k + ptx::lane_index() / 4 * C::kTileK, last_k / C::kTileK * C::kTileK);
#pragma unroll
    for (int i = 0; i < kOwnGroups * kLaneLines; ++i) {
      const uint32_t group = min(first_group_ + i / kLaneLines, C::kWGroups - 1);
      words_[i] = scales.fetch_as<uint32_t>({first_row + line_of(group, i), k});
    }
  }

  __device__ void store(float* groups) const {
    const uint32_t lane = ptx::lane_index();
#pragma unroll
    for (int i = 0; i < kOwnGroups && first_group_ + i < C::kWGroups; ++i) {
#pragma unroll
      for (int chunk = 0; chunk < C::kChunks; ++chunk) {
        const auto value = [&](int line) { return decode(words_[i * kLaneLines + line], chunk); };
        const uint32_t place = (first_group_ + i) * C::kSlabChunks + lane / 4 * C::kChunks + chunk;
        reinterpret_cast<float4*>(groups)[place * 4 + lane % 4] = {value(0), value(1), value(2),
                                                                   value(3)};
      }
    }
  }

 private:
  static constexpr int kOwnGroups = ceil_div(C::kWGroups, C::kScaleWarps);

  __device__ static float decode(uint32_t word, int chunk) {
    return kWord == StepWord::one_f32 ? __uint_as_float(word)
                                      : decode_e8m0(word >> (8 * chunk) & 0xFF);
  }

  uint32_t first_group_;
  uint32_t words_[kOwnGroups * kLaneLines];
};

// The same for the many rows of a straight tile's x, where a vector holds the float32 scales of
// four chunks. Finding a cell takes multiplications, for which promotion has to wait.
template <typename C>
class VectorPlates {
 public:
  __device__ VectorPlates(const gpu::ScaleReader& scales, uint32_t first_row, uint32_t first_k,
                          uint32_t last_k, uint32_t warp)
      : first_group_(warp * kOwnGroups) {
    constexpr uint32_t kVectorK = kVectorChunks * C::kChunkK;
    if (first_group_ >= C::kXGroups) return;
#pragma unroll
    for (int plate = 0; plate < kOwnGroups * kDepth; ++plate) {
      const uint32_t row = first_row + (first_group_ + plate / kDepth) * kPlateLines + line();
      const uint32_t k = first_k + (plate % kDepth * kPlateChunks + first_chunk()) * C::kChunkK;
      vectors_[plate] = scales.fetch_as<float4>({row, min(k, last_k / kVectorK * kVectorK)});
    }
  }

  __device__ void store(float* groups) const {
    float* own = groups + (first_group_ * C::kSlabChunks + first_chunk()) * kPlateLines +
                 line() % (kPlateLines / 2) * 2 + line() / (kPlateLines / 2);
#pragma unroll
    for (int plate = 0; plate < kOwnGroups * kDepth; ++plate, own += kPlateChunks * kPlateLines) {
      if (first_group_ + plate / kDepth >= C::kXGroups) break;
      const float values[]{vectors_[plate].x, vectors_[plate].y, vectors_[plate].z,
                           vectors_[plate].w};
#pragma unroll
      for (int chunk = 0; chunk < kVectorChunks; ++chunk) own[chunk * kPlateLines] = values[chunk];
    }
  }

 private:
  static constexpr int kDepth = C::kSlabChunks / kPlateChunks;
  static constexpr int kOwnGroups = ceil_div(C::kXGroups, C::kScaleWarps);
  static constexpr int kVectorChunks = kVectorBytes / sizeof(float);

  // This lane's, in a plate.
  __device__ static uint32_t line() { return ptx::lane_index() / 2; }
  __device__ static uint32_t first_chunk() { return ptx::lane_index() % 2 * kVectorChunks; }

  uint32_t first_group_;
  float4 vectors_[kOwnGroups * kDepth];
};

// The first two slabs of w go to L2, as the tile loader has the first weights do.
template <typename C>
__device__ inline void prefetch_cells(const Params& params, SharedMemory<C>& shared,
                                      uint32_t thread) {
  constexpr uint32_t kSlabK = C::kScaleTileSteps * C::kTileK;
  const uint32_t col = TileScheduler<C>(params, shared).origin().col;
  const StepRange steps = own_steps<C>(params);
  const uint32_t end =
      min((steps.first + min(steps.count, 2 * C::kScaleTileSteps)) * C::kTileK, params.k);
#pragma unroll 1
  for (uint32_t line = thread; line < C::kSegments; line += C::kScaleThreads) {
#pragma unroll 1
    for (uint32_t k = steps.first * C::kTileK; k < end; k += kSlabK) {
      params.scales.w_loop.prefetch({col + line * C::kSegmentRows, k});
    }
  }
}

// Waits for a free slot only once the cells are on their way.
template <typename C>
__device__ inline void load_slab(const Params& params, WorkTile origin, uint32_t first_step,
                                 uint32_t warp, SharedMemory<C>& shared,
                                 const PipelineState<kScaleStages>& ring) {
  const gpu::Scales& scales = params.scales;
  const uint32_t k = first_step * C::kTileK;
  auto& slab = shared.cells[ring.slot()];
  const auto fill_x = [&](const auto& x) {
    ring.producer_acquire();
    x.store(slab[C::kWGroups][0]);
  };
  const auto fill = [&](const auto& w) {
    // The last warp has the fewest groups of w, and so gets the first of x.
    [[maybe_unused]] const uint32_t x_warp = C::kScaleWarps - 1 - warp;
    if constexpr (C::kXGroups == 0) {
      ring.producer_acquire();
    } else if (!C::kSwapAB && params.x_scale_has_vectors) {
      fill_x(VectorPlates<C>(scales.x_loop, origin.row, k, params.k - 1, x_warp));
    } else {
      fill_x(Plates<C, C::kXGroups, 1>(scales.x_loop, origin.row, k, params.k - 1, x_warp));
    }
    w.store(slab[0][0]);
  };
  if constexpr (C::kSegmentRows == 1 && C::kChunks == 4 && C::kScaleTileSteps == 8) {
    using enum StepWord;
    if (params.w_step_word == four_e8m0) {
      return fill(StepPlates<C, four_e8m0>(scales.w_loop, origin.col, k, params.k - 1, warp));
    }
    if (params.w_step_word == one_f32) {
      return fill(StepPlates<C, one_f32>(scales.w_loop, origin.col, k, params.k - 1, warp));
    }
  }
  fill(Plates<C, C::kWGroups, C::kSegmentRows>(scales.w_loop, origin.col, k, params.k - 1, warp));
}

}  // namespace mirgemm::sm90::fine
