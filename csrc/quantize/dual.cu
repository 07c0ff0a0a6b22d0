// quantize_dual on a GPU. A block takes a DualTile, which is one K step of the transpose.
#include "ptx/grid_dependency.cuh"
#include "ptx/prefetch.cuh"
#include "quantize/dual.h"
#include "quantize/dual_columns.h"
#include "quantize/dual_passes.cuh"

namespace mirgemm::gpu {
namespace {

// All blocks of a strip run at about the same time, and with an index all would wait for memory. So
// each brings its share of the next strip of x into L2.
template <DType kX, DualPass kPass>
__device__ void prefetch_next_strip(const DualJob& job, TileIndex tile) {
  constexpr uint32_t kLineCols = 128 / bytes_of(kX);
  constexpr uint32_t kRowLines = kDualSide / kLineCols;
  if (threadIdx.x >= job.prefetched_rows * kRowLines) return;
  const Matrix& x = job.problem.x.values;
  const uint32_t strip = kGoesBackwards<kPass> ? tile.n - 1 : tile.n + 1;
  const uint32_t row = tile.m * job.prefetched_rows + threadIdx.x / kRowLines;
  const uint32_t col = strip * kDualSide + threadIdx.x % kRowLines * kLineCols;
  if (row < x.rows && col < x.cols)
    ptx::prefetch_to_l2(x.row_data(row) + size_t{col} * bytes_of(kX));
}

// Finding amax takes fewer registers than encoding.
template <DType kX, DualPass kPass>
constexpr int kBlocksOf =
    kDualBlocksOf<kX> + (kX == DType::bf16 && kPass == DualPass::find_amax ? 1 : 0);

template <DType kX, DualPass kPass>
__global__ void __launch_bounds__(kDualThreads, kBlocksOf<kX, kPass>)
    quantize_dual_kernel(const __grid_constant__ DualJob job, const DualOrder tiles) {
  __shared__ DualTile tile;
  ptx::let_next_kernel_start();
  const TileIndex index = tile_of_block<kPass>(tiles);
  ptx::wait_for_earlier_kernels();
  const DualPlace place(job.problem, job.geometry, index);
  DualFragment<kX> fragment;
  prefetch_next_strip<kX, kPass>(job, index);
  place.load(fragment);
  if (kPass == DualPass::find_amax && place.is_empty()) return;
  run_pass<kPass>(job, place, tile, fragment);
}

template <DType kX>
void run(const DualQuantizeProblem& problem, const DeviceInfo& device, Runtime& runtime) {
  DualJob job(problem);
  // An index may name each row many times and far apart, and one strip of x fits in L2.
  const DualOrder tiles(
      prepare({&job, 1}, problem.cols(), device, runtime),
      problem.index != nullptr ? DualOrder::Way::down_strips : DualOrder::Way::along_rows);
  if (problem.index != nullptr && problem.rows >= 2 * problem.x.values.rows) {
    job.prefetched_rows = ceil_div(problem.x.values.rows, tiles.run());
  }
  const LaunchShape shape{
      .blocks = tiles.size(), .threads = kDualThreads, .starts_early = device.runs_sm90};
  launch_passes(job, [&]<DualPass kPass>() {
    launch(quantize_dual_kernel<kX, kPass>, shape, runtime, job, tiles);
  });
}

}  // namespace

void quantize_dual(const DualQuantizeProblem& problem, const DeviceInfo& device, Runtime& runtime) {
  if (has_only_column_scales(problem)) return quantize_columns(problem, device, runtime);
  switch (problem.x.values.dtype) {
    case DType::bf16: return run<DType::bf16>(problem, device, runtime);
    case DType::f16: return run<DType::f16>(problem, device, runtime);
    default: return run<DType::f32>(problem, device, runtime);
  }
}

}  // namespace mirgemm::gpu
