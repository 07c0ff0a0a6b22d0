// dequantize on a GPU. Each thread reads one scale and a few packets of that scale's group.
#include "cuda/backend.h"
#include "cuda/launch.cuh"
#include "quantize/share.cuh"

namespace mirgemm::gpu {
namespace {

template <DType kQ>
__global__ void dequantize_kernel(const __grid_constant__ DequantizeProblem problem,
                                  const Teams teams) {
  const Share share = teams.share(blockIdx.x, threadIdx.x);
  Packet<kQ> packets[kPacketsPerThread];
  load_share(packets, problem.q, share);
  const float scale = problem.scale.cell(share.grid_row, share.grid_col);
#pragma unroll
  for (int i = 0; i < kPacketsPerThread; ++i) {
    const Piece& piece = share.pieces[i];
    if (piece.count == 0) continue;
    float values[kPacketSize];
    packets[i].decode(values);
#pragma unroll
    for (float& value : values) value *= scale;
    store_floats(problem.y, piece.row * problem.q.cols + piece.col, values, piece.count);
  }
}

}  // namespace

void dequantize(const DequantizeProblem& problem, Runtime& runtime) {
  const Teams teams(problem.groups, /*whole_groups=*/false);
  const LaunchShape shape{.blocks = teams.blocks(), .threads = teams.block_threads()};
  if (problem.q.dtype == DType::e4m3) {
    launch<dequantize_kernel<DType::e4m3>>(shape, runtime, problem, teams);
  } else {
    launch<dequantize_kernel<DType::e5m2>>(shape, runtime, problem, teams);
  }
}

}  // namespace mirgemm::gpu
