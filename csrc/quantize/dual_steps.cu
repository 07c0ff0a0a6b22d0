// What comes before the passes of quantize_dual: scratch memory, and a list of each step's rows.
#include "cuda/routing.cuh"
#include "ptx/grid_dependency.cuh"
#include "quantize/dual_passes.cuh"

namespace mirgemm::gpu {
namespace {

struct Words {
  uint32_t* first = nullptr;
  int64_t count = 0;

  // For the whole grid.
  __device__ void fill(uint32_t bits) const {
#pragma unroll 4
    for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count;
         i += gridDim.x * blockDim.x) {
      first[i] = bits;
    }
  }
};

// What the tiles need to know of a routing or an index.
struct StepList {
  uint32_t count;
  StepRows* steps;
  int32_t* sources;  // with an index
};

// For a whole warp. ExpertSpan's steps are the tiles of a grouped product with one column.
__device__ StepRows find_step(const Routing& routing, uint32_t rows, uint32_t step) {
  const uint32_t routed =
      ptx::settled(routed_rows(routing, rows));  // first, as that brings all offsets to L1
  ExpertScan<kStepRows, 1> scan(routing, rows, 1);
  OutputTile tile = scan.find(step);
  if (tile.row_end == 0) {
    const int64_t first = routed + int64_t{step - scan.tiles()} * kStepRows;
    tile = {.row = static_cast<uint32_t>(min(first, int64_t{rows})),
            .expert = routing.exists() ? StepRows::kNoExpert : 0,
            .row_end = rows};
  }
  return {.first = tile.row,
          .count = static_cast<int>(min(tile.row_end - tile.row, kStepRows)),
          .expert = tile.expert};
}

// A warp for each step. It spares two launches as well: it clears the amaxes, and writes the scales
// that an expert with no rows will keep.
__global__ void list_steps_kernel(const __grid_constant__ DualQuantizeProblem problem,
                                  const StepList list, const Words amaxes, const Words scales,
                                  const Words more_scales) {
  ptx::let_next_kernel_start();
  const uint32_t step = blockIdx.x * (blockDim.x / ptx::kWarpSize) + ptx::warp_index();
  ptx::wait_for_earlier_kernels();
  amaxes.fill(0);
  scales.fill(__float_as_uint(kSmallestScale));
  more_scales.fill(__float_as_uint(kSmallestScale));
  if (step >= list.count) return;
  const StepRows rows = find_step(problem.routing, problem.rows, step);
  if (ptx::lane_index() == 0) list.steps[step] = rows;
  if (list.sources == nullptr) return;
  int32_t sources[kStepRows / ptx::kWarpSize];
#pragma unroll
  for (int i = 0; i < kStepRows / ptx::kWarpSize; ++i) {
    const int row = i * ptx::kWarpSize + ptx::lane_index();
    sources[i] = row < rows.count ? max(problem.source_row(rows.first + row), -1L) : -1;
  }
#pragma unroll
  for (int i = 0; i < kStepRows / ptx::kWarpSize; ++i) {
    list.sources[size_t{step} * kStepRows + i * ptx::kWarpSize + ptx::lane_index()] = sources[i];
  }
}

// Those of the transpose, if each expert has its own.
Words expert_scales(const DualQuantizeProblem& problem) {
  if (problem.granularity != Granularity::row || problem.transposed.codes == nullptr) return {};
  return {.first = reinterpret_cast<uint32_t*>(problem.transposed.scales),
          .count = problem.routing.experts * problem.cols()};
}

bool lists_steps(const DualQuantizeProblem& problem) {
  return problem.routing.exists() || problem.index != nullptr;
}

template <typename T>
T* scratch_for(int64_t count, Runtime& runtime) {
  return static_cast<T*>(runtime.scratch(count * sizeof(T)));
}

// Returns all of them. If steps are listed, they have yet to be cleared.
Words allocate_amaxes(std::span<DualJob> jobs, Runtime& runtime) {
  const DualQuantizeProblem& problem = jobs.front().problem;
  if (!jobs.front().has_two_passes() || problem.given != nullptr) return {};
  const bool by_row = problem.granularity == Granularity::row;
  const int64_t rows = by_row ? problem.matrices * problem.rows : 0;
  const int64_t cols =
      by_row ? std::max(problem.matrices, problem.routing.experts) * problem.cols() : 1;
  const int64_t count = jobs.size() * (rows + cols);
  uint32_t* bits =
      lists_steps(problem) ? scratch_for<uint32_t>(count, runtime) : zeroed_words(count, runtime);
  for (size_t i = 0; i < jobs.size(); ++i) {
    jobs[i].row_amax_bits = bits + (i * (rows + cols));
    jobs[i].col_amax_bits = jobs[i].row_amax_bits + rows;
  }
  return {.first = bits, .count = count};
}

}  // namespace

TileSchedule prepare(std::span<DualJob> jobs, int64_t cols, const DeviceInfo& device,
                     Runtime& runtime) {
  const DualQuantizeProblem& problem = jobs.front().problem;
  const Words amaxes = allocate_amaxes(jobs, runtime);
  // The rows that have no expert may take one step more than the transpose has.
  const int64_t count = problem.steps() + (problem.routing.exists() ? 1 : 0);
  if (lists_steps(problem)) {
    constexpr int kWarps = 4;
    const StepList list{.count = static_cast<uint32_t>(count),
                        .steps = scratch_for<StepRows>(count, runtime),
                        .sources = problem.index != nullptr
                                       ? scratch_for<int32_t>(count * kStepRows, runtime)
                                       : nullptr};
    for (DualJob& job : jobs) {
      job.geometry.listed = list.steps;
      job.geometry.sources = list.sources;
    }
    // A few rows for many experts leave more to fill than to list.
    const int64_t blocks = std::max<int64_t>(ceil_div(count, kWarps), device.processors);
    const LaunchShape shape{
        .blocks = blocks, .threads = kWarps * ptx::kWarpSize, .starts_early = device.runs_sm90};
    launch(list_steps_kernel, shape, runtime, problem, list, amaxes, expert_scales(problem),
           jobs.size() > 1 ? expert_scales(jobs[1].problem) : Words{});
  }
  return TileSchedule::cover(count * kStepRows, cols, kDualSide, kDualSide, problem.matrices);
}

}  // namespace mirgemm::gpu
