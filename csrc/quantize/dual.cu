// quantize_dual on a GPU. A block takes a DualTile, which is one K step of the transpose. With a
// routing, a small launch before the passes lists each step's rows.
#include "cuda/routing.cuh"
#include "ptx/grid_dependency.cuh"
#include "quantize/dual.h"
#include "quantize/dual_passes.cuh"

namespace mirgemm::gpu {
namespace {

// A warp for each step. ExpertSpan's steps are the tiles of a grouped product with one column.
__global__ void list_steps_kernel(const __grid_constant__ Routing routing, uint32_t rows,
                                  uint32_t count, StepRows* steps) {
  ptx::let_next_kernel_start();
  const uint32_t step = blockIdx.x * (blockDim.x / ptx::kWarpSize) + ptx::warp_index();
  ptx::wait_for_earlier_kernels();
  if (step >= count) return;
  ExpertScan<kStepRows, 1> scan(routing, rows, 1);
  OutputTile tile = scan.find(step);
  if (tile.row_end == 0) {
    const int64_t first = routed_rows(routing, rows) + int64_t{step - scan.tiles()} * kStepRows;
    tile = {.row = static_cast<uint32_t>(min(first, int64_t{rows})),
            .expert = static_cast<uint32_t>(routing.experts),
            .row_end = rows};
  }
  if (ptx::lane_index() != 0) return;
  steps[step] = {.first = tile.row,
                 .count = static_cast<int>(min(tile.row_end - tile.row, kStepRows)),
                 .expert = tile.expert};
}

const StepRows* list_steps(const DualQuantizeProblem& problem, int64_t count,
                           const DeviceInfo& device, Runtime& runtime) {
  constexpr int kWarps = 4;
  auto* steps = static_cast<StepRows*>(runtime.scratch(count * sizeof(StepRows)));
  const LaunchShape shape{.blocks = ceil_div(count, kWarps),
                          .threads = kWarps * ptx::kWarpSize,
                          .starts_early = device.runs_sm90};
  launch(list_steps_kernel, shape, runtime, problem.routing, problem.rows, count, steps);
  return steps;
}

template <DType kX, DualPass kPass>
__global__ void __launch_bounds__(kDualThreads, kX == DType::f32 ? 2 : kDualBlocks)
    quantize_dual_kernel(const __grid_constant__ DualJob job, const TileOrder<> tiles,
                         const StepRows* steps) {
  __shared__ DualTile tile;
  ptx::let_next_kernel_start();
  const TileIndex index = tile_of_block<kPass>(tiles);
  ptx::wait_for_earlier_kernels();
  const DualPlace place(job.problem, index, steps);
  DualFragment<kX> fragment;
  place.load(fragment, job.problem.x.values_of(index.batch));
  run_pass<kPass>(job, place, tile, fragment);
}

template <DType kX>
void run(const DualQuantizeProblem& problem, const DeviceInfo& device, Runtime& runtime) {
  // The rows that have no expert may take one step more than the transpose has.
  const int64_t steps = problem.steps() + (problem.routing.exists() ? 1 : 0);
  const auto schedule = TileSchedule::cover(steps * kStepRows, problem.cols(), kDualSide, kDualSide,
                                            problem.matrices);
  const StepRows* listed =
      problem.routing.exists() ? list_steps(problem, steps, device, runtime) : nullptr;
  const LaunchShape shape{
      .blocks = schedule.count(), .threads = kDualThreads, .starts_early = device.runs_sm90};
  DualJob job{.problem = problem};
  launch_passes({&job, 1}, runtime, [&]<DualPass kPass>() {
    launch(quantize_dual_kernel<kX, kPass>, shape, runtime, job, TileOrder(schedule), listed);
  });
}

}  // namespace

void quantize_dual(const DualQuantizeProblem& problem, const DeviceInfo& device, Runtime& runtime) {
  switch (problem.x.values.dtype) {
    case DType::bf16: return run<DType::bf16>(problem, device, runtime);
    case DType::f16: return run<DType::f16>(problem, device, runtime);
    default: return run<DType::f32>(problem, device, runtime);
  }
}

}  // namespace mirgemm::gpu
