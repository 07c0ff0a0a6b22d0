// dequantize on a GPU. Each thread reads a few packets, and the scale of each.
#include "core/divisor.h"
#include "cuda/launch.h"
#include "epilogue/store.cuh"
#include "ptx/grid_dependency.cuh"
#include "quantize/quantize.h"
#include "quantize/share.cuh"

namespace mirgemm::gpu {
namespace {

template <DType kQ>
__global__ void dequantize_kernel(const __grid_constant__ DequantizeProblem problem,
                                  const Teams teams, const Divisor block_cols) {
  ptx::let_next_kernel_start();
  const Share share = teams.share(blockIdx.x, threadIdx.x);
  ptx::wait_for_earlier_kernels();
  Packet<kQ> packets[kPacketsPerThread];
  load_share(packets, problem.q, share);
  float scales[kPacketsPerThread];
#pragma unroll
  for (int i = 0; i < kPacketsPerThread; ++i) {
    scales[i] = problem.scale.at_block(share.grid_row, share.pieces[i].col / block_cols);
  }
#pragma unroll
  for (int i = 0; i < kPacketsPerThread; ++i) {
    const Piece& piece = share.pieces[i];
    if (piece.count == 0) continue;
    float values[kPacketSize];
    packets[i].decode(values);
#pragma unroll
    for (float& value : values) value *= scales[i];
    epilogue::round_and_store(problem.y, piece.row * problem.q.cols + piece.col, values,
                              piece.count);
  }
}

}  // namespace

void dequantize(const DequantizeProblem& problem, const DeviceInfo& device, Runtime& runtime) {
  // If no packet straddles two groups, teams take whole rows, so that warps move long runs.
  Groups spans = problem.groups;
  if (spans.block_cols % kPacketSize == 0) spans.block_cols = spans.cols;
  const Teams teams(spans, /*whole_groups=*/false);
  const Divisor block_cols(problem.groups.block_cols);
  const LaunchShape shape{
      .blocks = teams.blocks(), .threads = teams.block_threads(), .starts_early = device.runs_sm90};
  if (problem.q.dtype == DType::e4m3) {
    launch(dequantize_kernel<DType::e4m3>, shape, runtime, problem, teams, block_cols);
  } else {
    launch(dequantize_kernel<DType::e5m2>, shape, runtime, problem, teams, block_cols);
  }
}

}  // namespace mirgemm::gpu
