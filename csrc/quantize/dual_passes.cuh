// The passes that quantize DualTiles, whatever their values are made from.
//
// Block scales lie within a tile, so one pass does it all. Row and tensor scales take two: the
// first leaves the amaxes in scratch memory, and the second goes through the tiles backwards, to
// start on what is still in L2.
#pragma once

#include <span>

#include "cuda/launch.h"
#include "quantize/dual_place.cuh"

namespace mirgemm::gpu {

enum class DualPass : uint8_t {
  whole,      // find amax, then encode
  find_amax,  // into scratch
  encode,     // by the given scale, or else by the amax in scratch
};

struct DualJob {
  DualQuantizeProblem problem;
  uint32_t* row_amax_bits = nullptr;  // laid out as the two results' scales
  uint32_t* col_amax_bits = nullptr;
};

template <DualPass kPass>
__device__ TileIndex tile_of_block(const TileOrder<>& tiles) {
  return tiles[kPass == DualPass::encode ? gridDim.x - 1 - blockIdx.x : blockIdx.x];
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

// For the whole block. A second call must follow a __syncthreads.
template <DualPass kPass, DType kX>
__device__ __forceinline__ void run_pass(const DualJob& job, const DualPlace& place, DualTile& tile,
                                         DualFragment<kX>& fragment) {
  const DualQuantizeProblem& problem = job.problem;
  const Granularity granularity = problem.granularity;
  const int64_t cell = place.scale_index();
  uint32_t* const amax_bits = DualTile::has_column() ? job.col_amax_bits : job.row_amax_bits;
#pragma unroll
  for (Packet<kX>& packet : fragment) packet = packet.infinities_to_nan();
  float amax = 0;
  if constexpr (kPass != DualPass::encode) {
    amax = tile.line_amax(fragment);
    if (granularity == Granularity::tensor || granularity == Granularity::block) {
      amax = block_max(amax);
    } else if (DualTile::has_column() && place.is_unrouted()) {
      amax = 0;
    }
  } else if (granularity == Granularity::row ? cell >= 0 : problem.given == nullptr) {
    amax = __uint_as_float(amax_bits[max(cell, 0L)]);
  }

  if constexpr (kPass == DualPass::find_amax) {
    if (cell >= 0) atomicMax(amax_bits + cell, __float_as_uint(amax));
  } else {
    const float scale = problem.given != nullptr ? *problem.given : ScaleRule{}.scale(amax);
    if (cell >= 0) place.output().scales[cell] = scale;  // tiles that share it write the same
    tile.set_line_scale(scale);
    keep_packed(fragment);
    if (problem.as_is.codes != nullptr) tile.store(fragment, place.as_is());
    if (problem.transposed.codes == nullptr) return;
    if (place.is_unrouted()) {
#pragma unroll
      for (int i = 0; i < kPacketSize; ++i) fragment[i] = {};
      keep_packed(fragment);  // or every block would pay for these zeros
    }
    keep_packed(fragment);
    tile.store_transposed(fragment, place.transposed());
  }
}

inline void clear_amax(std::span<DualJob> jobs, Runtime& runtime) {
  const DualQuantizeProblem& problem = jobs.front().problem;
  const bool by_row = problem.granularity == Granularity::row;
  const int64_t rows = by_row ? problem.matrices * problem.rows : 0;
  const int64_t cols =
      by_row ? std::max(problem.matrices, problem.routing.experts) * problem.cols() : 1;
  uint32_t* bits = zeroed_words(jobs.size() * (rows + cols), runtime);
  for (DualJob& job : jobs) {
    job.row_amax_bits = bits;
    job.col_amax_bits = bits + rows;
    bits += rows + cols;
  }
}

// Calls launch_pass.operator()<DualPass>() for each that these jobs need. They differ only in their
// results.
template <typename LaunchPass>
void launch_passes(std::span<DualJob> jobs, Runtime& runtime, LaunchPass launch_pass) {
  const DualQuantizeProblem& problem = jobs.front().problem;
  if (problem.granularity == Granularity::group || problem.granularity == Granularity::block) {
    return launch_pass.template operator()<DualPass::whole>();
  }
  if (problem.given == nullptr) {
    clear_amax(jobs, runtime);
    launch_pass.template operator()<DualPass::find_amax>();
  }
  launch_pass.template operator()<DualPass::encode>();
}

}  // namespace mirgemm::gpu
