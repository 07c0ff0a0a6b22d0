// quantize_dual on a GPU. A block takes a DualTile, which is one K step of the transpose.
#include "cuda/routing.cuh"
#include "ptx/fence.cuh"
#include "ptx/grid_dependency.cuh"
#include "quantize/dual.h"
#include "quantize/dual_passes.cuh"

namespace mirgemm::gpu {
namespace {

// On Hopper, bfloat16 takes so few registers to decode that one more block fits.
#if __CUDA_ARCH__ == 900
constexpr int kBf16Blocks = kDualBlocks + 1;
#else
constexpr int kBf16Blocks = kDualBlocks;
#endif

template <DType kX>
constexpr int kBlocksPerSm = kX == DType::bf16 ? kBf16Blocks : (kX == DType::f16 ? kDualBlocks : 2);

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

template <DType kX, DualPass kPass>
__global__ void __launch_bounds__(kDualThreads, kBlocksPerSm<kX>)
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

// Tiles go down one strip of columns after another, and blocks draw their numbers from a counter.
struct Strips {
  TileOrder<> tiles;
  Divisor by_height;
  uint32_t lag;        // in tiles, and no less than a strip
  uint32_t* drawn;     // the counter
  uint32_t* arrivals;  // for each strip, the tiles whose amax has been found
};

// Both passes in one launch, where each column has a scale and no row has. A block finds the amax
// of its tile, and then encodes an earlier one, which is still in L2. So x comes from memory once.
//
// It waits only for the first half of blocks that drew before it, and those halves never wait.
template <DType kX>
__global__ void __launch_bounds__(kDualThreads, kBlocksPerSm<kX>)
    quantize_strips_kernel(const __grid_constant__ DualJob job, const Strips strips) {
  __shared__ DualTile tile;
  __shared__ uint32_t drawn;
  ptx::let_next_kernel_start();
  ptx::wait_for_earlier_kernels();
  if (threadIdx.x == 0) drawn = atomicAdd(strips.drawn, 1);
  __syncthreads();
#pragma unroll 1
  for (int half = 0; half < 2; ++half) {
    const uint32_t number = drawn - half * strips.lag;
    if (number >= strips.tiles.size()) continue;
    const TileIndex index = strips.tiles[number];
    const DualPlace place(job.problem, index, /*steps=*/nullptr);
    DualFragment<kX> fragment;
    place.load(fragment, job.problem.x.values_of(index.batch));
    uint32_t* const arrived = strips.arrivals + number / strips.by_height;
    if (half == 0) {
      run_pass<DualPass::find_amax>(job, place, tile, fragment);
      __syncthreads();
      // Not in the warp that waits below, as each takes a round trip.
      if (threadIdx.x == ptx::kWarpSize) ptx::increment_release(arrived);
    } else {
      while (threadIdx.x == 0 && ptx::load_acquire(arrived) < job.problem.steps()) {
      }
      __syncthreads();
      run_pass<DualPass::encode>(job, place, tile, fragment);
    }
  }
}

template <DType kX>
void run_in_strips(const DualQuantizeProblem& problem, TileSchedule schedule,
                   const DeviceInfo& device, Runtime& runtime) {
  schedule.raster_height = schedule.tiles_m;
  // Far enough that blocks seldom wait, and no further, to leave room in L2.
  const int64_t lag = schedule.tiles_m + (device.processors * 3 / 4);
  const int64_t columns = problem.matrices * problem.cols();
  uint32_t* words = zeroed_words(columns + 1 + (schedule.count() / schedule.tiles_m), runtime);
  const Strips strips{.tiles = TileOrder(schedule),
                      .by_height = Divisor(schedule.tiles_m),
                      .lag = static_cast<uint32_t>(std::min(lag, schedule.count())),
                      .drawn = words + columns,
                      .arrivals = words + columns + 1};
  const LaunchShape shape{.blocks = schedule.count() + strips.lag,
                          .threads = kDualThreads,
                          .starts_early = device.runs_sm90};
  launch(quantize_strips_kernel<kX>, shape, runtime, {.problem = problem, .col_amax_bits = words},
         strips);
}

template <DType kX>
void run(const DualQuantizeProblem& problem, const DeviceInfo& device, Runtime& runtime) {
  auto [schedule, steps] = cover_rows(problem, problem.cols(), device, runtime);
  if (problem.granularity == Granularity::row && problem.as_is.codes == nullptr &&
      steps == nullptr) {
    return run_in_strips<kX>(problem, schedule, device, runtime);
  }
  // An index may name each row many times and far apart, and one strip of x fits in L2.
  if (problem.index != nullptr) schedule.raster_height = schedule.tiles_m;
  const LaunchShape shape{
      .blocks = schedule.count(), .threads = kDualThreads, .starts_early = device.runs_sm90};
  DualJob job{.problem = problem};
  launch_passes({&job, 1}, runtime, [&]<DualPass kPass>() {
    launch(quantize_dual_kernel<kX, kPass>, shape, runtime, job, TileOrder(schedule), steps);
  });
}

}  // namespace

DualGrid cover_rows(const DualQuantizeProblem& problem, int64_t cols, const DeviceInfo& device,
                    Runtime& runtime) {
  // The rows that have no expert may take one step more than the transpose has.
  const int64_t count = problem.steps() + (problem.routing.exists() ? 1 : 0);
  const auto schedule =
      TileSchedule::cover(count * kStepRows, cols, kDualSide, kDualSide, problem.matrices);
  if (!problem.routing.exists()) return {.schedule = schedule};

  constexpr int kWarps = 4;
  auto* steps = static_cast<StepRows*>(runtime.scratch(count * sizeof(StepRows)));
  const LaunchShape shape{.blocks = ceil_div(count, kWarps),
                          .threads = kWarps * ptx::kWarpSize,
                          .starts_early = device.runs_sm90};
  launch(list_steps_kernel, shape, runtime, problem.routing, problem.rows, count, steps);
  return {.schedule = schedule, .steps = steps};
}

void quantize_dual(const DualQuantizeProblem& problem, const DeviceInfo& device, Runtime& runtime) {
  switch (problem.x.values.dtype) {
    case DType::bf16: return run<DType::bf16>(problem, device, runtime);
    case DType::f16: return run<DType::f16>(problem, device, runtime);
    default: return run<DType::f32>(problem, device, runtime);
  }
}

}  // namespace mirgemm::gpu
