// dequantize on a GPU. Each thread reads a few packets, and the scale of each.
#include "core/divisor.h"
#include "cuda/launch.h"
#include "epilogue/store.cuh"
#include "ptx/grid_dependency.cuh"
#include "ptx/warp.cuh"
#include "quantize/quantize.h"
#include "quantize/share.cuh"

namespace mirgemm::gpu {
namespace {

// Finds the scale of a packet, which lies within one group.
struct GroupFinder {
  explicit GroupFinder(const Groups& groups)
      : matrix_rows(groups.matrix_rows),
        grid_rows_per_matrix(groups.grid_rows_per_matrix()),
        by_matrix(groups.matrix_rows),
        by_block_rows(groups.block_rows),
        by_block_cols(groups.block_cols) {}

  __device__ uint32_t grid_row(uint32_t row) const {
    const uint32_t matrix = row / by_matrix;
    return matrix * grid_rows_per_matrix + (row - matrix * matrix_rows) / by_block_rows;
  }

  uint32_t matrix_rows;
  uint32_t grid_rows_per_matrix;
  Divisor by_matrix;
  Divisor by_block_rows;
  Divisor by_block_cols;
};

template <DType kQ, bool kPlain>
__global__ void dequantize_kernel(const __grid_constant__ DequantizeProblem problem,
                                  const Teams teams, const GroupFinder groups) {
  ptx::let_next_kernel_start();
  const Share share =
      kPlain ? teams.plain_share(blockIdx.x, threadIdx.x) : teams.share(blockIdx.x, threadIdx.x);
  const uint32_t grid_row = groups.grid_row(share.pieces[0].row);
  ptx::wait_for_earlier_kernels();
  if (share.pieces[0].count == 0) return;
  Packet<kQ> packets[kPacketsPerThread];
  load_share<kPlain, /*kLastUse=*/true>(packets, problem.q, share);  // a product may want y in L2
  float scales[kPacketsPerThread];
#pragma unroll
  for (int i = 0; i < kPacketsPerThread; ++i) {
    const uint32_t col = share.pieces[i].count > 0 ? share.pieces[i].col : 0;
    scales[i] = problem.scale.at_block(grid_row, col / groups.by_block_cols);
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
                              kPlain ? kPacketSize : piece.count);
  }
}

template <bool kPlain>
void run(const DequantizeProblem& problem, const Teams& teams, const DeviceInfo& device,
         Runtime& runtime) {
  const LaunchShape shape{
      .blocks = teams.blocks(), .threads = teams.block_threads(), .starts_early = device.runs_sm90};
  const auto kernel = problem.q.dtype == DType::e4m3 ? dequantize_kernel<DType::e4m3, kPlain>
                                                     : dequantize_kernel<DType::e5m2, kPlain>;
  launch(kernel, shape, runtime, problem, teams, GroupFinder(problem.groups));
}

}  // namespace

void dequantize(const DequantizeProblem& problem, const DeviceInfo& device, Runtime& runtime) {
  // A team takes part of one row. If no packet straddles two groups, that is a long run.
  constexpr int32_t kRunCols = ptx::kWarpSize * kPacketsPerThread * kPacketSize;
  Groups spans = problem.groups;
  spans.block_rows = 1;
  if (spans.block_cols % kPacketSize == 0) spans.block_cols = std::min(spans.cols, kRunCols);
  const Teams teams(spans, /*whole_groups=*/false);
  problem.q.has_aligned_rows() && teams.are_plain() ? run<true>(problem, teams, device, runtime)
                                                    : run<false>(problem, teams, device, runtime);
}

}  // namespace mirgemm::gpu
