// The gradient of experts' weights with mma.sync. A block takes a tile of one expert, and each of
// its warps a square of that. There is no shared memory: fragments come straight from global
// memory, and warps that share rows find them in L1.
//
// A sum does not depend on the order of K as long as both operands have the same. So a lane loads
// 16 neighbouring codes of a row, and gives four of them to each mma.
#include "core/tile_schedule.h"
#include "cuda/launch.h"
#include "cuda/packet.cuh"
#include "cuda/routing.cuh"
#include "portable/wgrad.h"
#include "ptx/mma.cuh"
#include "ptx/warp.cuh"

namespace mirgemm::portable {
namespace {

constexpr int kSquare = 32;
constexpr int kWarpsM = 4;
constexpr int kWarpsN = 2;
constexpr int kThreads = kWarpsM * kWarpsN * ptx::kWarpSize;

constexpr int kRowLanes = 4;  // that share a row of a fragment
constexpr int kFragmentRows = ptx::kWarpSize / kRowLanes;
constexpr int kFragments = kSquare / kFragmentRows;

using Codes = gpu::Packet<DType::e4m3, kVectorBytes>;

// A pair of neighbouring columns for each fragment of grad's rows, and of x's.
using Accumulators = float2[kFragments][kFragments];

// Rows beyond a matrix repeat its last, and their results are not stored.
__device__ uint32_t clamped(uint32_t row, const WgradOperand& operand) {
  return min(row, static_cast<uint32_t>(operand.codes.rows - 1));
}

__device__ void load(Codes (&codes)[kFragments], const WgradOperand& operand, uint32_t first_row,
                     int64_t first_col) {
  const uint32_t row = first_row + ptx::lane_index() / kRowLanes;
  const int64_t col = first_col + ptx::lane_index() % kRowLanes * kVectorBytes;
#pragma unroll
  for (int i = 0; i < kFragments; ++i) {
    codes[i] = Codes::load(operand.codes, clamped(row + i * kFragmentRows, operand), col,
                           static_cast<int>(operand.codes.cols - col));
  }
}

__device__ uint2 widened(uint32_t four) { return ptx::widen_four<DType::e4m3, DType::f16>(four); }

__device__ void multiply(Accumulators& acc, const Codes (&a)[kFragments],
                         const Codes (&b)[kFragments]) {
#pragma unroll
  for (int word = 0; word < kVectorBytes / 4; ++word) {
#pragma unroll
    for (int i = 0; i < kFragments; i += 2) {
#pragma unroll
      for (int j = 0; j < kFragments; ++j) {
        ptx::mma<DType::f16>(acc[i][j], acc[i + 1][j], widened(a[i].words[word]),
                             widened(a[i + 1].words[word]), widened(b[j].words[word]));
      }
    }
  }
}

// Calls visit(fragment of grad, fragment of x, the pair's row in y, its first column).
template <typename Visit>
__device__ void for_each_pair(uint32_t first_row, uint32_t first_col, Visit visit) {
#pragma unroll
  for (int i = 0; i < kFragments; ++i) {
#pragma unroll
    for (int j = 0; j < kFragments; ++j) {
      visit(i, j, first_row + i * kFragmentRows + ptx::lane_index() / kRowLanes,
            first_col + j * kFragmentRows + ptx::lane_index() % kRowLanes * 2);
    }
  }
}

// For a whole warp, which passes over 32 experts at a time.
__device__ ExpertSpan span_before(const WgradProblem& problem, uint32_t expert) {
  ExpertSpan span{.passed = expert};
  for (uint32_t first = 0; first < expert; first += ptx::kWarpSize) {
    const uint32_t own = min(first + ptx::lane_index(), expert - 1);
    const uint32_t offset = gpu::clamped_offset(problem.routing, own, problem.columns());
    const uint32_t end = ptx::scan_lanes(max(offset, span.row_end),
                                         [](uint32_t a, uint32_t b) { return max(a, b); });
    const uint32_t before = __shfl_up_sync(ptx::kAllLanes, end, 1);
    const uint32_t rows = end - (ptx::lane_index() == 0 ? span.row_end : before);
    span.step_end += __reduce_add_sync(ptx::kAllLanes, ceil_div(rows, kStepRows));
    span.row_end = __reduce_max_sync(ptx::kAllLanes, end);
  }
  return span;
}

__global__ void __launch_bounds__(kThreads)
    wgrad_kernel(const __grid_constant__ WgradProblem problem, const TileOrder<> tiles) {
  const TileIndex tile = tiles[blockIdx.x];
  const uint32_t expert = tile.batch;
  const uint32_t warp = ptx::warp_index();
  const uint32_t first_row = (tile.m * kWarpsM + warp / kWarpsN) * kSquare;
  const uint32_t first_col = (tile.n * kWarpsN + warp % kWarpsN) * kSquare;
  if (first_row >= problem.n() || first_col >= problem.k()) return;
  ExpertSpan span = span_before(problem, expert);
  const StepInterval steps = problem.steps_of(expert, span);

  Accumulators acc{};
  for (uint32_t step = steps.begin; step < steps.end; ++step) {
    Accumulators partial{};
#pragma unroll 1
    for (int col = 0; col < kStepRows; col += kRowLanes * kVectorBytes) {
      Codes a[kFragments];
      Codes b[kFragments];
      load(a, problem.grad, first_row, int64_t{step} * kStepRows + col);
      load(b, problem.x, first_col, int64_t{step} * kStepRows + col);
      multiply(partial, a, b);
    }
    const auto scale = [&](const WgradOperand& operand, uint32_t row) {
      return *operand.scale_at(expert, clamped(row, operand), step);
    };
    for_each_pair(first_row, first_col, [&](int i, int j, uint32_t row, uint32_t col) {
      acc[i][j].x += partial[i][j].x * scale(problem.x, col) * scale(problem.grad, row);
      acc[i][j].y += partial[i][j].y * scale(problem.x, col + 1) * scale(problem.grad, row);
    });
  }

  for_each_pair(first_row, first_col, [&](int i, int j, uint32_t row, uint32_t col) {
    if (row >= problem.n()) return;
    const int64_t index = (expert * problem.n() + row) * problem.y_row_stride + col;
    if (col < problem.k()) store_float(problem.y.data, problem.y.dtype, index, acc[i][j].x);
    if (col + 1 < problem.k()) store_float(problem.y.data, problem.y.dtype, index + 1, acc[i][j].y);
  });
}

}  // namespace

void wgrad(const WgradProblem& problem, Runtime& runtime) {
  const auto schedule = TileSchedule::cover(problem.n(), problem.k(), kWarpsM * kSquare,
                                            kWarpsN * kSquare, problem.experts());
  gpu::launch(wgrad_kernel, {.blocks = schedule.count(), .threads = kThreads}, runtime, problem,
              TileOrder(schedule));
}

}  // namespace mirgemm::portable
