// FP8 x FP8 on Hopper: one persistent block for each SM, with a role for each warp.
//
//   warp 0       one thread loads tiles of x and w by TMA           tile_loader.cuh
//   warps 1-3    load scales and bias                               scale_loader.cuh
//   warps 4-11   two warpgroups of 64 rows each multiply and store  main_loop.cuh, epilogue.cuh
//
// Shared memory (block.cuh) holds three rings, each with a full and an empty barrier for a slot:
//
//   stages    128 of K from x and w     full: TMA                empty: the cluster's consumers
//   slabs     block scales of 8 stages  full: scale warps, TMA   empty: this block's consumers
//   epilogue  a tile's other scales     full: scale warps        empty: this block's consumers
//
// and staging memory that each consumer warp has to itself. The rings run on across tiles, so the
// next tile loads during an epilogue.
#pragma once

#include "cuda/launch.cuh"
#include "ptx/grid_dependency.cuh"
#include "sm90/epilogue.cuh"
#include "sm90/main_loop.cuh"
#include "sm90/scale_loader.cuh"
#include "sm90/tile_loader.cuh"

namespace mirgemm::sm90 {

// 128 threads with 40 registers and 256 with 232 fill the 168 each that the block starts with.
inline constexpr int kProducerRegisters = 40;
inline constexpr int kConsumerRegisters = 232;

template <typename C>
__device__ inline void set_up(const Params& params, SharedMemory<C>& shared) {
  namespace cp = cuda::ptx;
  if (threadIdx.x == 0) {
    shared.stage_ring.init(1, kConsumerWarps * params.cluster_blocks);
    shared.slab_ring.init(kScaleThreads, kConsumerWarps * ptx::kWarpSize);
    shared.epilogue_ring.init(kScaleThreads, kConsumerWarps * ptx::kWarpSize);
    cp::fence_mbarrier_init(cp::sem_release, cp::scope_cluster);
  }
  __syncthreads();
  if (params.cluster_blocks > 1) {
    cp::barrier_cluster_arrive(cp::sem_relaxed);
    cp::barrier_cluster_wait();
  }
}

template <typename C>
__device__ inline void consume(const Params& params, SharedMemory<C>& shared, uint32_t warp) {
  MainLoop<C> main_loop(params, shared, warp);
  Epilogue<C> epilogue(params, shared, warp);
  for (TileWalk walk(params); !walk.done(); walk.next()) {
    float sums[C::kTileN / 2]{};
    main_loop.run(sums);
    epilogue.run(sums);
  }
  epilogue.drain();
}

template <typename C>
__global__ void __launch_bounds__(C::kThreads, 1) gemm(const __grid_constant__ Params params) {
  extern __shared__ __align__(kAtomBytes) uint8_t shared_bytes[];
  // Left to itself, the compiler would read a special register for this address inside the K loop.
  const uint32_t address = ptx::uniform(__cvta_generic_to_shared(shared_bytes));
  auto& shared = *static_cast<SharedMemory<C>*>(__cvta_shared_to_generic(address));
  set_up(params, shared);
  ptx::wait_for_earlier_kernels();
  ptx::let_next_kernel_start();

  const uint32_t warp = ptx::warp_index();
  if (warp < kProducerWarps) {
    ptx::shrink_registers_to<kProducerRegisters>();
    if (warp > 0) {
      load_scales(params, shared, threadIdx.x - ptx::kWarpSize);
    } else if (ptx::elect_one()) {
      load_tiles(params, shared);
    }
  } else {
    ptx::grow_registers_to<kConsumerRegisters>();
    consume(params, shared, warp - kProducerWarps);
  }
}

template <int kId>
struct Launcher {
  using C = Config<kId>;
  static_assert(sizeof(SharedMemory<C>) <= C::kLayout.shared_bytes);

  static void run(const Params& params, const Plan& plan, const Runtime& runtime) {
    gpu::launch<gemm<C>>({.blocks = plan.blocks,
                          .threads = C::kThreads,
                          .shared_bytes = C::kLayout.shared_bytes,
                          .cluster_blocks = plan.candidate.cluster,
                          .starts_early = true},
                         runtime, params);
  }
};

template <Scaling kScaling>
void launch(const Params& params, const Plan& plan, const Runtime& runtime) {
  gpu::dispatch<Launcher, Family::sm90, kScaling>(plan.candidate.kernel_id, params, plan, runtime);
}

}  // namespace mirgemm::sm90
