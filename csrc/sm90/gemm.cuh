// The Hopper kernel: persistent blocks, with a role for each warp.
//
//   warp 0       one thread loads tiles of x and w by TMA           tile_loader.cuh
//   warps 1-3    load scales and bias                               scale_loader.cuh
//                but if grouped, warp 3 finds the tiles             tile_walk.cuh
//   then         one to three warpgroups multiply and store         straight/ or swapped/
//   last         in some kernels, four warps quantize x             quantizer.cuh
//                or split a float32 operand into bfloat16 parts     floats/splitter.cuh
//                or load a w that TMA cannot read                   unaligned/
//
// A consumer warpgroup takes 64 rows of one operand and all of the other's tile. In a straight
// kernel those rows are x's, which suits a large FP8 x. In a swapped one they are w's: x can then
// be as narrow as 16 rows, w can be converted in registers, and a cluster can split K. Accumulators
// that stay in the tensor cores need only direct_loop.cuh, and true float32 has
// floats/split_loop.cuh. Both serve either kind. fine/ has the slabs of kernels for small blocks of
// scales. In an alternating kernel each warpgroup takes whole tiles instead, in turn with the other
// (turns.cuh).
//
// Shared memory (block.cuh) holds rings, each with a full and an empty barrier for a slot:
//
//   stages    a K step of x and w       full: TMA, last warps    empty: consumers, a peer's too
//   slabs     block scales, some steps  full: scale warps, TMA   empty: this block's consumers
//   parts     a K step, split           full: splitter           empty: this block's consumers
//   origins   where a routed tile lies  full: scheduler          empty: every other role
//   epilogue  a tile's other scales     full: scale warps        empty: this block's consumers
//   turn      the tensor cores          full: first warpgroup    empty: second warpgroup
//
// and staging memory for the epilogue. The rings run on across tiles, so the next tile loads during
// an epilogue. Two named barriers order the warpgroups of some narrow tiles
// (straight/burst_order.cuh).
#pragma once

#include "cuda/launch.cuh"
#include "ptx/grid_dependency.cuh"
#include "sm90/direct_loop.cuh"
#include "sm90/floats/split_loop.cuh"
#include "sm90/floats/splitter.cuh"
#include "sm90/quantizer.cuh"
#include "sm90/scale_loader.cuh"
#include "sm90/straight/epilogue.cuh"
#include "sm90/straight/main_loop.cuh"
#include "sm90/swap_ab/epilogue.cuh"
#include "sm90/swap_ab/main_loop.cuh"
#include "sm90/tile_loader.cuh"
#include "sm90/unaligned/aligner.cuh"

namespace mirgemm::sm90 {

// An SM has 512 registers for each of a warpgroup's 128 threads. Several consumer warpgroups need
// more than an even share, and get what the others can spare.
template <typename C>
inline constexpr int kProducerRegisters = C::kIsFine ? 72 : 40;

template <typename C>
inline constexpr int kHelperRegisters = C::kBf16x3 || C::kAligns ? 72 : 0;

template <typename C>
inline constexpr int kConsumerRegisters =
    (512 - kProducerRegisters<C> - kHelperRegisters<C>) / (C::kConsumerWarps / kGroupWarps) / 8 * 8;

// For one thread.
template <typename C>
__device__ inline void init_barriers(const Params& params, SharedMemory<C>& shared) {
  namespace cp = cuda::ptx;
  constexpr int kReadingWarps = C::kTeamWarps + (C::kBf16x3 ? kSplitterWarps : 0);
  constexpr int kTeamThreads = C::kTeamWarps * ptx::kWarpSize;
  constexpr int kWalkingThreads = 1 + C::kScaleThreads + C::kConsumerThreads;
  constexpr int kFillingWarps = C::kAligns ? kAlignerWarps : (C::kQuantizes ? 1 : 0);
  shared.stage_ring.init(1 + kFillingWarps * ptx::kWarpSize,
                         kReadingWarps * StageReader<C>::kReleasingLanes * params.sharing_blocks);
  if (C::kScalesInLoop) shared.slab_ring.init(C::kScaleThreads, C::kConsumerThreads);
  if (C::kBf16x3) shared.part_ring.init(floats::kSplitterThreads, C::kConsumerThreads);
  if (C::kGrouped) shared.origin_ring.init(ptx::kWarpSize, kWalkingThreads);
  if (C::kPingPong) shared.turn_ring.init(kTeamThreads, kTeamThreads);
  shared.epilogue_ring.init(C::kScaleThreads, kTeamThreads);
  cp::mbarrier_init(C::kGrouped ? &shared.tile_wanted : &shared.reduction_full, 1);
  cp::fence_mbarrier_init(cp::sem_release, cp::scope_cluster);
}

// The loading warps prefetch while the barriers are made, and while the cluster meets.
template <typename C>
__device__ inline void set_up(const Params& params, SharedMemory<C>& shared, uint32_t warp) {
  namespace cp = cuda::ptx;
  const bool has_peers = params.sharing_blocks * params.split.parts() > 1;
  if (threadIdx.x == kProducerWarps * ptx::kWarpSize) init_barriers(params, shared);
  if (has_peers) cp::barrier_cluster_arrive(cp::sem_relaxed);
  if (warp == 0) {
    prefetch_tiles(params, shared);
  } else if (warp < kProducerWarps) {
    if constexpr (C::kIsFine) fine::prefetch_cells(params, shared, threadIdx.x - ptx::kWarpSize);
  }
  __syncthreads();
  if (has_peers) cp::barrier_cluster_wait();
}

// A call would serialize the wgmmas, and the longest main loops are beyond what nvcc would inline.
template <typename C>
__device__ __forceinline__ void consume(const Params& params, SharedMemory<C>& shared,
                                        uint32_t warp) {
  using Fp8Loop = std::conditional_t<C::kSwapAB, swap_ab::MainLoop<C>, straight::MainLoop<C>>;
  using FloatLoop = std::conditional_t<C::kBf16x3, floats::SplitLoop<C>, DirectLoop<C>>;
  using MainLoop = std::conditional_t<is_fp8(C::kWType) && !C::kIsFast, Fp8Loop, FloatLoop>;
  using Epilogue = std::conditional_t<C::kSwapAB, swap_ab::Epilogue<C>, straight::Epilogue<C>>;
  MainLoop main_loop(params, shared, warp);
  Epilogue epilogue(params, shared, warp);
  TileScheduler<C> walk(params, shared);
  if (C::kPingPong && warp >= C::kTeamWarps) walk.next();
  for (; !walk.done(); walk.next()) {
    float sums[C::kAccumulators]{};
    if constexpr (C::kGrouped && !C::kSwapAB) {
      const uint32_t first_row = walk.origin().row + warp / kGroupWarps * ptx::kWgmmaRows;
      const bool has_rows = ptx::uniform(first_row < walk.origin().row_end);
      has_rows ? main_loop.run(sums) : main_loop.skip();
    } else {
      main_loop.run(sums);
    }
    epilogue.run(sums);
    if (C::kPingPong) walk.next();
  }
  epilogue.drain();
}

template <typename C>
__global__ void __launch_bounds__(C::kThreads, C::kBlocksPerSm)
    gemm(const __grid_constant__ Params params) {
  extern __shared__ __align__(kAtomBytes) uint8_t shared_bytes[];
  // Left to itself, the compiler would read a special register for this address inside the K loop.
  const uint32_t address = ptx::uniform(__cvta_generic_to_shared(shared_bytes));
  auto& shared = *static_cast<SharedMemory<C>*>(__cvta_shared_to_generic(address));
  const uint32_t warp = ptx::warp_index();
  set_up(params, shared, warp);

  constexpr bool kMovesRegisters = C::kConsumerWarps > kGroupWarps;
  static_assert(!kMovesRegisters || (C::kBlocksPerSm == 1 && !C::kQuantizes));

  // Each role that reads memory waits for earlier kernels. Consumers write only once they have been
  // fed, so they need not.
  if (warp < kProducerWarps) {
    if constexpr (kMovesRegisters) ptx::shrink_registers_to<kProducerRegisters<C>>();
    if (C::kGrouped && warp > C::kScaleWarps) {
      ptx::wait_for_earlier_kernels();
      if constexpr (C::kGrouped) schedule_tiles(params, shared);
    } else if (warp > 0) {
      ptx::wait_for_earlier_kernels();
      load_scales(params, shared, threadIdx.x - ptx::kWarpSize);
    } else {
      load_tiles(params, shared);
    }
  } else if (C::kQuantizes && warp >= kProducerWarps + C::kConsumerWarps) {
    if constexpr (C::kQuantizes) quantize_x(params, shared, warp % kQuantizerWarps);
  } else if (C::kBf16x3 && warp >= kProducerWarps + C::kConsumerWarps) {
    if constexpr (C::kBf16x3) {
      if constexpr (kMovesRegisters) ptx::shrink_registers_to<kHelperRegisters<C>>();
      floats::Splitter<C>(params, shared, threadIdx.x % floats::kSplitterThreads).run();
    }
  } else if (C::kAligns && warp >= kProducerWarps + C::kConsumerWarps) {
    if constexpr (C::kAligns) {
      if constexpr (kMovesRegisters) ptx::shrink_registers_to<kHelperRegisters<C>>();
      unaligned::align_w(params, shared, threadIdx.x % unaligned::kThreads);
    }
  } else {
    if constexpr (kMovesRegisters) ptx::grow_registers_to<kConsumerRegisters<C>>();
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
                          .cluster_blocks = plan.candidate.cluster(),
                          .starts_early = true},
                         runtime, params);
  }

  static int blocks_per_sm() {
    return gpu::occupancy<gemm<C>>(C::kThreads, C::kLayout.shared_bytes);
  }
};

template <Family kFamily, Scaling kScaling>
void Unit<kFamily, kScaling>::launch(const Params& params, const Plan& plan,
                                     const Runtime& runtime) {
  gpu::dispatch<Launcher, kFamily, kScaling>(plan.candidate.kernel_id, params, plan, runtime);
}

template <Family kFamily, Scaling kScaling>
int Unit<kFamily, kScaling>::blocks_per_sm(int kernel_id) {
  return gpu::blocks_per_sm<Launcher, kFamily, kScaling>(kernel_id);
}

}  // namespace mirgemm::sm90
