// A swapped kernel's sums are the transpose of y. They are finished in patches of 16 x 16.
#pragma once

#include "cuda/packet.cuh"
#include "sm90/block.cuh"

namespace mirgemm::sm90::swap_ab {

// Where a patch lies in its tile: in these 16 rows of x, and these 16 of w, which are one warp's.
struct PatchPlace {
  uint32_t band;
  uint32_t warp;
};

// A thread's share, laid out as ptx::wgmma's sums.
struct alignas(kVectorBytes) Patch {
  static constexpr int kSize = 8;

  template <int kCount>
  __device__ static Patch of(const float (&sums)[kCount], int band) {
    Patch patch;
#pragma unroll
    for (int i = 0; i < kSize; ++i) patch.values[i] = sums[band * kSize + i];
    return patch;
  }

  // Within the patch, as a part of y.
  __device__ static uint32_t row_of(int i) { return i / 4 * 8 + ptx::lane_index() % 4 * 2 + i % 2; }
  __device__ static uint32_t col_of(int i) { return i / 2 % 2 * 8 + ptx::lane_index() / 4; }

  // Whether a value belongs to one of the warp's rows of w.
  template <typename C>
  __device__ static bool has(int i) {
    return i / 2 % 2 * 8 < C::kWarpRows;
  }

  float values[kSize];
};

static_assert(sizeof(Patch) * ptx::kWarpSize == kAtomBytes);

// Scales are applied one after the other, as their product alone might underflow.
template <typename C>
__device__ inline Patch with_scales_and_bias(Patch patch, PatchPlace place,
                                             const SharedMemory<C>& shared) {
  if constexpr (!C::kHasScales) return patch;
  const EpilogueData<C>& data = shared.epilogues[0];
  const float* x_scales = data.x_scales;
  if constexpr (C::kQuantizes) x_scales = shared.quantizer.epilogue_scales;
#pragma unroll
  for (int i = 0; i < Patch::kSize; ++i) {
    if (!Patch::has<C>(i)) continue;
    const uint32_t col = place.warp * C::kWarpRows + Patch::col_of(i);
    float& value = patch.values[i];
    if constexpr (is_fp8(C::kXType)) {
      const float x_scale = x_scales[place.band * kFragmentRows + Patch::row_of(i)];
      value = fmaf(value * data.w_scales[col], x_scale, data.bias[col]);
    } else {
      value = fmaf(value, data.w_scales[col], data.bias[col]);
    }
  }
  return patch;
}

// Eight lanes hold neighbours in a row, which as float32 fill a sector.
template <typename C>
__device__ inline void store_float32(const Params& params, const Patch& patch, WorkTile corner) {
  const uint32_t row = corner.row + Patch::row_of(0);
  const uint32_t col = corner.col + Patch::col_of(0);
  float* first = static_cast<float*>(params.y.data) + params.y_index(corner.batch, row, col);
#pragma unroll
  for (int i = 0; i < Patch::kSize; ++i) {
    const uint32_t down = Patch::row_of(i) - Patch::row_of(0);
    const uint32_t right = Patch::col_of(i) - Patch::col_of(0);
    if (Patch::has<C>(i) && row + down < corner.row_end && col + right < params.n) {
      first[int64_t{down} * params.n + right] = patch.values[i];
    }
  }
}

// Writes a patch to y, whatever its type and alignment. For 16 bits, a turn through an atom of
// shared memory leaves each lane with 8 neighbours in a row.
template <typename C>
__device__ inline void store_patch(const Params& params, const Patch& patch, PatchPlace place,
                                   WorkTile tile, void* atom) {
  const WorkTile corner{.row = tile.row + place.band * kFragmentRows,
                        .col = tile.col + place.warp * C::kWarpRows,
                        .batch = tile.batch,
                        .row_end = tile.row_end};
  if (params.y.dtype == DType::f32) return store_float32<C>(params, patch, corner);

  // Keeps the writes free of bank conflicts.
  const auto run_of = [&](uint32_t lane) -> Patch& {
    return static_cast<Patch*>(atom)[lane ^ (lane / 4 % 4)];
  };
  __syncwarp();
#pragma unroll
  for (int i = 0; i < Patch::kSize; ++i) {
    run_of(Patch::row_of(i) * 2 + i / 2 % 2).values[ptx::lane_index() / 4] = patch.values[i];
  }
  __syncwarp();
  const Patch run = run_of(ptx::lane_index());
  const uint32_t row = corner.row + ptx::lane_index() / 2;
  const uint32_t right = ptx::lane_index() % 2 * Patch::kSize;
  const uint32_t col = corner.col + right;
  if (right < C::kWarpRows && row < corner.row_end && col < params.n) {
    gpu::store_floats(params.y, params.y_index(tile.batch, row, col), run.values, params.n - col);
  }
}

}  // namespace mirgemm::sm90::swap_ab
