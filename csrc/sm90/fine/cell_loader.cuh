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

// The plates of one operand that a warp fetches for a slab. All are on their way at once.
template <typename C, int kGroups, int kLineRows>
class Plates {
 public:
  __device__ Plates(const gpu::ScaleReader& scales, uint32_t first_row, uint32_t first_k,
                    uint32_t last_k, uint32_t warp)
      : scales_(scales), warp_(warp) {
    const uint32_t lane = ptx::lane_index();
    cells_ = scales.fetch_each<kCount * kLaneLines>(/*expert=*/0, [&](int i) {
      const uint32_t plate = min(plate_of(i / kLaneLines), kGroups * kDepth - 1);
      const uint32_t line = line_of(plate / kDepth, i);
      const uint32_t chunk = plate % kDepth * kPlateChunks + lane / 4;
      return gpu::Place{first_row + line * kLineRows, min(first_k + chunk * C::kChunkK, last_k)};
    });
  }

  // `groups` are the operand's, in a free slot.
  __device__ void store(float* groups) const {
    float values[kCount * kLaneLines];
    scales_.decode(cells_, values);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float* own = values + i * kLaneLines;
      if (plate_of(i) >= kGroups * kDepth) break;
      reinterpret_cast<float4*>(groups)[plate_of(i) * ptx::kWarpSize + ptx::lane_index()] = {
          own[0], own[1], own[2], own[3]};
    }
  }

 private:
  static constexpr int kDepth = C::kSlabChunks / kPlateChunks;
  static constexpr int kCount = ceil_div(kGroups * kDepth, C::kScaleWarps);

  __device__ uint32_t plate_of(int turn) const { return warp_ * kCount + turn; }

  const gpu::ScaleReader& scales_;
  uint32_t warp_;
  gpu::RawCells<kCount * kLaneLines> cells_;
};

// The same for the weights of MXFP8, in a slab of 8 steps. One word holds a step's four scales, so
// a quarter of the loads will do, which a short kernel would otherwise have to wait for.
template <typename C>
class PackedPlates {
 public:
  __device__ PackedPlates(const gpu::ScaleReader& scales, uint32_t first_row, uint32_t first_k,
                          uint32_t last_k, uint32_t warp)
      : first_group_(warp * kCount) {
    const uint32_t k = min(first_k + ptx::lane_index() / 4 * C::kTileK, last_k + 1 - C::kTileK);
#pragma unroll
    for (int i = 0; i < kCount * kLaneLines; ++i) {
      const uint32_t group = min(first_group_ + i / kLaneLines, C::kWGroups - 1);
      words_[i] = scales.fetch_word({first_row + line_of(group, i), k});
    }
  }

  __device__ void store(float* groups) const {
    const uint32_t lane = ptx::lane_index();
#pragma unroll
    for (int i = 0; i < kCount && first_group_ + i < C::kWGroups; ++i) {
#pragma unroll
      for (int chunk = 0; chunk < C::kChunks; ++chunk) {
        const auto value = [&](int line) {
          return decode_e8m0(words_[i * kLaneLines + line] >> (8 * chunk) & 0xFF);
        };
        const uint32_t place = (first_group_ + i) * C::kSlabChunks + lane / 4 * C::kChunks + chunk;
        reinterpret_cast<float4*>(groups)[place * 4 + lane % 4] = {value(0), value(1), value(2),
                                                                   value(3)};
      }
    }
  }

 private:
  static constexpr int kCount = ceil_div(C::kWGroups, C::kScaleWarps);

  uint32_t first_group_;
  uint32_t words_[kCount * kLaneLines];
};

// The first two slabs of w go to L2, as the tile loader has the first weights do.
template <typename C>
__device__ inline void prefetch_cells(const Params& params, SharedMemory<C>& shared,
                                      uint32_t thread) {
  constexpr uint32_t kSlabK = C::kSlabSteps * C::kTileK;
  const uint32_t col = TileWalk<C>(params, shared).origin().col;
  const StepRange steps = own_steps<C>(params);
  const uint32_t end =
      min((steps.first + min(steps.count, 2 * C::kSlabSteps)) * C::kTileK, params.k);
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
__device__ inline void load_slab(const Params& params, Origin origin, uint32_t first_step,
                                 uint32_t warp, SharedMemory<C>& shared,
                                 const Cursor<kSlabSlots>& ring) {
  const gpu::Scales& scales = params.scales;
  const uint32_t k = first_step * C::kTileK;
  const auto fill = [&](const auto& w) {
    auto& slab = shared.cells[ring.slot()];
    if constexpr (C::kXGroups > 0) {
      const Plates<C, C::kXGroups, 1> x(scales.x_loop, origin.row, k, params.k - 1, warp);
      ring.wait_until_empty();
      x.store(slab[C::kWGroups][0]);
    } else {
      ring.wait_until_empty();
    }
    w.store(slab[0][0]);
  };
  if constexpr (C::kSegmentRows == 1 && C::kChunks == 4 && C::kSlabSteps == 8) {
    if (params.w_scales_are_packed) {
      return fill(PackedPlates<C>(scales.w_loop, origin.col, k, params.k - 1, warp));
    }
  }
  fill(Plates<C, C::kWGroups, C::kSegmentRows>(scales.w_loop, origin.col, k, params.k - 1, warp));
}

}  // namespace mirgemm::sm90::fine
