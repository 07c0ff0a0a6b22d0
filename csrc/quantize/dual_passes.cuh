// The passes that quantize DualTiles, whatever their values are made from.
//
// Block scales lie within a tile, so one pass does it all. Row and tensor scales take two: the
// first leaves the amaxes in scratch memory for the second.
#pragma once

#include <span>

#include "core/device.h"
#include "cuda/launch.h"
#include "quantize/dual_order.h"
#include "quantize/dual_place.cuh"

namespace mirgemm::gpu {

enum class DualPass : uint8_t {
  whole,      // find amax, then encode
  find_amax,  // into scratch
  encode,     // by the given scale, or else by the amax in scratch
};

struct DualJob {
  explicit DualJob(const DualQuantizeProblem& whole) : problem(whole), geometry(whole) {}

  [[nodiscard]] bool has_two_passes() const {
    return problem.granularity == Granularity::row || problem.granularity == Granularity::tensor;
  }

  DualQuantizeProblem problem;
  DualGeometry geometry;
  uint32_t* row_amax_bits = nullptr;  // laid out as the two results' scales
  uint32_t* col_amax_bits = nullptr;
  uint32_t prefetched_rows = 0;  // by each block, if an index names rows several times
};

// Gives one or two jobs their scratch memory. They have the same rows, and the first is no
// narrower. With a routing or an index, that takes a small kernel. Returns the tiles that cover the
// jobs' rows and `cols` columns.
TileSchedule prepare(std::span<DualJob> jobs, int64_t cols, const DeviceInfo& device,
                     Runtime& runtime);

// Each pass starts on what is still in L2. So the first goes backwards, from where the kernel that
// wrote x has ended, and the second forwards.
template <DualPass kPass>
inline constexpr bool kGoesBackwards = kPass != DualPass::encode;

template <DualPass kPass>
__device__ TileIndex tile_of_block(const DualOrder& tiles) {
  return tiles[kGoesBackwards<kPass> ? gridDim.x - 1 - blockIdx.x : blockIdx.x];
}

// The compiler then decodes the fragment anew, where it would keep 64 floats in registers.
template <DType kX>
__device__ void keep_packed(DualFragment<kX>& fragment) {
#pragma unroll
  for (int i = 0; i < kPacketSize; ++i) {
#pragma unroll
    for (int j = 0; j < kPacketSize / Packet<kX>::kElementsPerWord; ++j) {
      asm volatile("" : "+r"(fragment[i].words[j]));
    }
  }
}

// Of all that shares a scale with this thread's line, within the tile.
template <DType kX>
__device__ __forceinline__ float find_amax(const DualJob& job, DualSides sides, DualTile& tile,
                                           const DualFragment<kX>& fragment) {
  const Granularity granularity = job.problem.granularity;
  if (granularity == Granularity::row || granularity == Granularity::group) {
    return tile.line_amax(fragment, sides);
  }
  return block_max(DualTile::largest_in_columns(fragment).largest_magnitude());
}

// For the whole block. A second call must follow a __syncthreads.
template <DualPass kPass, DType kX>
__device__ __forceinline__ void run_pass(const DualJob& job, const DualPlace& place, DualTile& tile,
                                         DualFragment<kX>& fragment) {
  const DualQuantizeProblem& problem = job.problem;
  const DualSides wanted = job.geometry.sides;
  const DualSides sides{wanted.as_is, wanted.transposed && !place.is_unrouted()};
  const int64_t cell = place.scale_index();
  uint32_t* const amax_bits = DualTile::has_column() ? job.col_amax_bits : job.row_amax_bits;
  float amax = 0;
  if constexpr (kPass == DualPass::encode) {
    if (problem.granularity == Granularity::row ? cell >= 0 : problem.given == nullptr) {
      amax = __uint_as_float(amax_bits[max(cell, 0L)]);
    }
  }
#pragma unroll
  for (Packet<kX>& packet : fragment) packet = packet.infinities_to_nan();
  if constexpr (kPass != DualPass::encode) amax = find_amax(job, sides, tile, fragment);

  if constexpr (kPass == DualPass::find_amax) {
    if (cell >= 0) atomicMax(amax_bits + cell, __float_as_uint(amax));
  } else {
    const float scale = problem.given != nullptr ? *problem.given : ScaleRule{}.scale(amax);
    if (cell >= 0) place.scales()[cell] = scale;  // tiles that share it write the same
    tile.set_line_scale(scale);
    keep_packed(fragment);
    CodeFragment rows;
    CodeFragment columns;
    tile.encode(fragment, sides, rows, columns);
    if (sides.as_is) DualTile::store(rows, place.as_is());
    if (sides.transposed) {
      tile.turn(columns);
      DualTile::store(columns, place.transposed());
    } else if (wanted.transposed) {
      DualTile::store({}, place.transposed());
    }
  }
}

// Calls launch_pass.operator()<DualPass>() for each that the job needs.
template <typename LaunchPass>
void launch_passes(const DualJob& job, LaunchPass launch_pass) {
  if (!job.has_two_passes()) return launch_pass.template operator()<DualPass::whole>();
  if (job.problem.given == nullptr) launch_pass.template operator()<DualPass::find_amax>();
  launch_pass.template operator()<DualPass::encode>();
}

}  // namespace mirgemm::gpu
