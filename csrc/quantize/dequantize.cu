// dequantize on a GPU. Each thread reads a few packets, and the scale of each. Both operands of a
// product can share a launch.
#include <algorithm>
#include <array>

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

struct Dequantizing {
  explicit Dequantizing(const DequantizeProblem& problem)
      : problem(problem),
        teams(spans_of(problem.groups), /*whole_groups=*/false),
        groups(problem.groups) {}

  // A team takes part of one row. If no packet straddles two groups, that is a long run.
  static Groups spans_of(Groups groups) {
    constexpr int32_t kRunCols = ptx::kWarpSize * kPacketsPerThread * kPacketSize;
    groups.block_rows = 1;
    if (groups.block_cols % kPacketSize == 0) groups.block_cols = std::min(groups.cols, kRunCols);
    return groups;
  }

  bool is_plain() const { return problem.q.has_aligned_rows() && teams.are_plain(); }

  DequantizeProblem problem;
  Teams teams;
  GroupFinder groups;
};

template <DType kQ, bool kPlain>
__device__ void dequantize_block(const Dequantizing& job, uint32_t block) {
  const auto& [problem, teams, groups] = job;
  const Share share =
      kPlain ? teams.plain_share(block, threadIdx.x) : teams.share(block, threadIdx.x);
  const uint32_t grid_row = groups.grid_row(share.pieces[0].row);
  ptx::wait_for_earlier_kernels();
  if (share.pieces[0].count == 0) return;
  Packet<kQ> packets[kPacketsPerThread];
  load_share<kPlain>(packets, problem.q, share);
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

template <DType kQ, bool kPlain>
__global__ void dequantize_kernel(const __grid_constant__ Dequantizing job) {
  ptx::let_next_kernel_start();
  dequantize_block<kQ, kPlain>(job, blockIdx.x);
}

// For the usual operands. The two take turns, and end with their first rows, which L2 then still
// holds as the product starts on them.
__global__ void dequantize_both_kernel(const __grid_constant__ std::array<Dequantizing, 2> jobs,
                                       uint32_t turns, uint32_t larger_job) {
  ptx::let_next_kernel_start();
  const uint32_t left = gridDim.x - 1 - blockIdx.x;
  const bool is_turn = left < 2 * turns;
  dequantize_block<DType::e4m3, /*kPlain=*/true>(jobs[is_turn ? left % 2 : larger_job],
                                                 is_turn ? left / 2 : left - turns);
}

LaunchShape shape_for(const Dequantizing& job, const DeviceInfo& device) {
  return {.blocks = job.teams.blocks(),
          .threads = job.teams.block_threads(),
          .starts_early = device.runs_sm90};
}

template <DType kQ>
auto dequantize_kernel_for(const Dequantizing& job) {
  return job.is_plain() ? dequantize_kernel<kQ, true> : dequantize_kernel<kQ, false>;
}

}  // namespace

void dequantize(std::span<const DequantizeProblem> problems, const DeviceInfo& device,
                Runtime& runtime) {
  if (problems.size() == 2) {
    const std::array jobs{Dequantizing(problems[0]), Dequantizing(problems[1])};
    LaunchShape shape = shape_for(jobs[0], device);
    const std::array blocks{jobs[0].teams.blocks(), jobs[1].teams.blocks()};
    shape.blocks = blocks[0] + blocks[1];
    const auto is_usual = [&](const Dequantizing& job) {
      return job.is_plain() && job.problem.q.dtype == DType::e4m3 &&
             job.teams.block_threads() == shape.threads;
    };
    if (std::ranges::all_of(jobs, is_usual)) {
      return launch(dequantize_both_kernel, shape, runtime, jobs, std::min(blocks[0], blocks[1]),
                    blocks[1] > blocks[0]);
    }
  }
  for (const DequantizeProblem& problem : problems) {
    const Dequantizing job(problem);
    launch(problem.q.dtype == DType::e4m3 ? dequantize_kernel_for<DType::e4m3>(job)
                                          : dequantize_kernel_for<DType::e5m2>(job),
           shape_for(job, device), runtime, job);
  }
}

}  // namespace mirgemm::gpu
