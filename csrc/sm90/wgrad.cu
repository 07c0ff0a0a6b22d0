// A weight's gradient on Hopper: persistent, warp-specialized pairs of blocks that multicast x.
//
//   warps 0-3     Producer             draws tiles, and loads their K steps with the scales
//   warps 4-11    Mainloop, Epilogue   two consumer warpgroups, with 128 columns of the tile each
//
// It differs from a Gemm in two ways. Tiles differ in their range of K, which only the GPU knows.
// And both operands have a scale for each row, so scales travel in the stages. A stage also says
// which tile it belongs to, which leaves the roles one pipeline between them: `full` passes a stage
// to the block's consumers, and `empty` passes it back once those of both blocks have read it.
#include "cuda/launch.h"
#include "sm90/tensor_map.h"
#include "sm90/wgrad/epilogue.cuh"
#include "sm90/wgrad/mainloop.cuh"
#include "sm90/wgrad/producer.cuh"

namespace mirgemm::sm90 {
namespace wgrad_kernel {
namespace {

constexpr int kThreads = (kWarpgroupWarps + kConsumerWarps) * ptx::kWarpSize;

template <bool kHasStepScales>
__device__ __forceinline__ void consume(const Params& params, Storage& shared, uint32_t warp) {
  Mainloop<kHasStepScales> mainloop(shared, warp);
  const Epilogue epilogue(params, shared, warp);
  // With the wait at the top of a loop, ptxas would take the whole loop to be divergent, and keep
  // wgmma's descriptors out of the uniform registers.
  if constexpr (kHasStepScales) {
    for (int steps = mainloop.await_tile(); steps != Work::kNoTile; steps = mainloop.await_tile()) {
      Accumulators acc{};
      const Work work = mainloop.finish(acc, steps);
      epilogue.run(acc, /*pass=*/0, work);
      epilogue.run(acc, /*pass=*/1, work);
    }
  } else {
    // Without scales in the K loop, there are registers to store a tile as the next one starts.
    Accumulators acc{};
    Work work{.row = INT32_MAX};  // beyond y, so the first round stores nothing
    for (int steps = mainloop.await_tile();; steps = mainloop.await_tile()) {
      epilogue.run(acc, /*pass=*/0, work);
      mainloop.start(acc, steps, /*meanwhile=*/[&] { epilogue.run(acc, /*pass=*/1, work); });
      if (steps == Work::kNoTile) break;
      work = mainloop.finish(acc, steps - 1);
    }
  }
  epilogue.drain();
}

__device__ void sync_pair() {
  cuda::ptx::barrier_cluster_arrive();
  cuda::ptx::barrier_cluster_wait();
}

template <bool kHasStepScales>
__global__ void __launch_bounds__(kThreads, 1) sm90_wgrad(const __grid_constant__ Params params) {
  namespace cp = cuda::ptx;
  extern __shared__ __align__(kAtomBytes) uint8_t shared_bytes[];
  // Left to itself, the compiler would read a special register for this address in the K loop.
  const uint32_t address = ptx::uniform(__cvta_generic_to_shared(shared_bytes));
  auto& shared = *static_cast<Storage*>(__cvta_shared_to_generic(address));
  const uint32_t warp = ptx::warp_index();
  if (threadIdx.x == 0) {
    shared.barriers.init(Producer<kHasStepScales>::kArrivals, Mainloop<kHasStepScales>::kArrivals);
    for (uint64_t& barrier : shared.tile_is_drawn) cp::mbarrier_init(&barrier, 1);
    cp::fence_mbarrier_init(cp::sem_release, cp::scope_cluster);
  }
  __syncwarp();
  sync_pair();

  // With step scales, accumulators and scales alone take 226 of a consumer's registers.
  constexpr int kProducerRegisters = kHasStepScales ? 24 : 40;
  constexpr int kConsumerRegisters = kHasStepScales ? 240 : 232;

  // Consumers need not wait for earlier kernels, as they write only once the producer has fed them.
  if (warp < kWarpgroupWarps) {
    ptx::shrink_registers_to<kProducerRegisters>();
    Producer<kHasStepScales>(params, shared, warp).run();
    sync_pair();
  } else {
    ptx::grow_registers_to<kConsumerRegisters>();
    consume<kHasStepScales>(params, shared, warp - kWarpgroupWarps);
    sync_pair();  // a block must outlive its peer's last arrival at its barriers
  }
}

template <bool kHasStepScales>
void launch(const WgradProblem& problem, const DeviceInfo& device, Runtime& runtime) {
  const Matrix y{.data = problem.y.data,
                 .dtype = problem.y.dtype,
                 .rows = problem.n(),
                 .cols = problem.k(),
                 .row_stride = problem.y_row_stride,
                 .col_stride = 1};
  const MatrixStack results{
      .first = y, .count = problem.experts(), .pitch_bytes = y.rows * y.pitch_bytes()};
  const TileSchedule schedule = wgrad_schedule(problem);
  const Params params{
      .grad = map_swizzled_tiles({.first = problem.grad.codes}, kWgradTileM, kStepRows),
      .x = map_swizzled_tiles({.first = problem.x.codes}, kWgradTileN / kWgradPair, kStepRows),
      .y = map_swizzled_tiles(results, kWarpRows, kSwizzleBytes),
      .problem = problem,
      .tiles = TileOrder(schedule),
      .tile_counter = static_cast<gpu::Counter*>(runtime.scratch(sizeof(gpu::Counter)))};
  const int64_t pairs = std::min<int64_t>(schedule.count(), device.resident_clusters[kWgradPair]);
  const gpu::LaunchShape shape{.blocks = pairs * kWgradPair,
                               .threads = kThreads,
                               .shared_bytes = sizeof(Storage),
                               .cluster_blocks = kWgradPair,
                               .starts_early = true};
  static_assert(sizeof(Storage) <= kH100.shared_bytes_per_block);
  gpu::launch_large<sm90_wgrad<kHasStepScales>>(shape, runtime, params);
}

}  // namespace
}  // namespace wgrad_kernel

void wgrad(const WgradProblem& problem, const DeviceInfo& device, Runtime& runtime) {
  problem.has_step_scales ? wgrad_kernel::launch<true>(problem, device, runtime)
                          : wgrad_kernel::launch<false>(problem, device, runtime);
}

}  // namespace mirgemm::sm90
