// The Hopper kernel: persistent, warp-specialized blocks that are composed of four parts.
//
//   Scheduler  scheduler/  says which work tiles the block takes
//   Producer   producer/   brings each K step of x and w into a pipeline of stages
//   Mainloop   mainloop/   multiplies them into accumulators, with any scales that vary along K
//   Epilogue   epilogue/   applies the other scales and the bias, and stores y
//
// Each part owns its shared memory and barriers, and its file says how they are used. This file
// gives each warp its role:
//
//   warp 0      Producer::load          one thread issues the TMA loads
//   warps 1-3   Mainloop::ScaleLoader   the scale warps fetch scales and bias, ahead of their use
//               Epilogue::Loader
//               Scheduler::run or       takes warp 3 from them, if that part needs a warp
//               Epilogue::store_staged
//   then        Mainloop, Epilogue      one to three consumer warpgroups
//   last        Producer::help or       a helper warpgroup, in kernels that transform an operand
//               Mainloop::help
//
// Every role follows the tiles with a Scheduler object of its own. The pipelines run on from tile
// to tile, so the next tile is loaded during an epilogue.
#pragma once

#include "ptx/grid_dependency.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/part.cuh"

namespace mirgemm::sm90 {

template <typename Scheduler, typename Producer, typename Mainloop, typename Epilogue>
class Gemm {
  using Shape = typename Producer::Shape;

  static constexpr int kScaleWarps = kWarpgroupWarps - 1 - Scheduler::kWarps - Epilogue::kWarps;
  static_assert(Epilogue::kWarps == 0 || (Scheduler::kWarps == 0 && Scheduler::kBriefs));
  static constexpr int kScaleThreads = kScaleWarps * ptx::kWarpSize;
  static constexpr int kFirstConsumerWarp = kWarpgroupWarps;
  static constexpr int kFirstHelperWarp = kFirstConsumerWarp + Shape::kConsumerWarps;
  static constexpr int kHelperWarps = Producer::kHelperWarps + Mainloop::kHelperWarps;
  static_assert(kHelperWarps == 0 || kHelperWarps == kWarpgroupWarps);

  // Several consumer warpgroups need more than an even share of the block's registers, and get what
  // the other warpgroups can spare.
  static constexpr int kConsumerWarpgroups = Shape::kConsumerWarps / kWarpgroupWarps;
  static constexpr bool kMovesRegisters = kConsumerWarpgroups > 1;
  static constexpr int kLoaderRegisters = Mainloop::Scales::kLoaderRegisters;
  static constexpr int kHelperRegisters = kHelperWarps > 0 ? 72 : 0;
  static constexpr int kConsumerRegisters =
      (Shape::kRegisterPool - kLoaderRegisters - kHelperRegisters) / kConsumerWarpgroups / 8 * 8;

 public:
  static constexpr int kThreads = (kFirstHelperWarp + kHelperWarps) * ptx::kWarpSize;

  struct alignas(kAtomBytes) SharedStorage {
    typename Producer::Buffers stages;
    typename Epilogue::Buffers staging;
    typename Mainloop::State mainloop;  // follows the buffers, as it may need their alignment
    typename Producer::State producer;
    typename Epilogue::State epilogue;
    typename Scheduler::State scheduler;

    __device__ Shared<Producer> of_producer() { return {stages, producer}; }
    __device__ Shared<Epilogue> of_epilogue() { return {staging, epilogue}; }
  };
  static_assert(sizeof(typename Producer::Buffers) % kAtomBytes == 0 &&
                sizeof(typename Epilogue::Buffers) % kAtomBytes == 0);

  __device__ __forceinline__ static void run(const Params& params) {
    extern __shared__ __align__(kAtomBytes) uint8_t shared_bytes[];
    // Left to itself, the compiler would read a special register for this address in the K loop.
    const uint32_t address = ptx::uniform(__cvta_generic_to_shared(shared_bytes));
    auto& shared = *static_cast<SharedStorage*>(__cvta_shared_to_generic(address));
    const uint32_t warp = ptx::warp_index();
    if (threadIdx.x == kFirstConsumerWarp * ptx::kWarpSize) init_barriers(params, shared);
    if (has_peers(params)) cuda::ptx::barrier_cluster_arrive(cuda::ptx::sem_relaxed);

    // Each role calls await_barriers once, and only after it has given up registers, as consumers
    // cannot get that far without them. Each that reads global memory then waits for earlier
    // kernels. Consumers need not, as they write only after the producer has fed them.
    if (warp < kFirstConsumerWarp) {
      if constexpr (kMovesRegisters) ptx::shrink_registers_to<kLoaderRegisters>();
      if (warp == 0) {
        Producer::load(params, shared.of_producer(), shared.scheduler,
                       [&] { await_barriers(params); });
      } else if (Scheduler::kWarps > 0 && warp > kScaleWarps) {
        await_barriers(params);
        ptx::wait_for_earlier_kernels();
        if constexpr (Scheduler::kWarps > 0) Scheduler::run(params, shared.scheduler);
      } else if (Epilogue::kWarps > 0 && warp > kScaleWarps) {
        await_barriers(params);
        if constexpr (Epilogue::kWarps > 0) Epilogue::store_staged(params, shared.of_epilogue());
      } else {
        load_scales(params, shared);
      }
    } else if (kHelperWarps > 0 && warp >= kFirstHelperWarp) {
      if constexpr (kMovesRegisters && kHelperWarps > 0) {
        ptx::shrink_registers_to<kHelperRegisters>();
      }
      await_barriers(params);
      help(params, shared, warp);
    } else {
      if constexpr (kMovesRegisters) ptx::grow_registers_to<kConsumerRegisters>();
      consume(params, shared, warp - kFirstConsumerWarp);
    }
  }

 private:
  using ScaleLoader = typename Mainloop::Scales::template Loader<kScaleThreads>;
  using EpilogueScaleLoader = typename Epilogue::template Loader<kScaleThreads>;

  __device__ static void init_barriers(const Params& params, SharedStorage& shared) {
    namespace cp = cuda::ptx;
    Producer::init(params, shared.producer, Shape::kTileWarps + Mainloop::kHelperWarps);
    Mainloop::init(shared.mainloop, kScaleThreads);
    Epilogue::init(shared.epilogue, kScaleThreads);
    Scheduler::init(
        params, shared.scheduler,
        /*followers=*/Producer::kLoadingThreads + kScaleThreads + Shape::kConsumerThreads);
    cp::fence_mbarrier_init(cp::sem_release, cp::scope_cluster);
  }

  __device__ static bool has_peers(const Params& params) { return params.cluster_blocks > 1; }

  // Until this block's are made, and those of its peers.
  __device__ static void await_barriers(const Params& params) {
    ptx::sync_block<kThreads>();
    if (has_peers(params)) cuda::ptx::barrier_cluster_wait();
  }

  // Finds the first tile while the barriers are made, unless it has to come through one of them.
  __device__ static Scheduler start(const Params& params, SharedStorage& shared) {
    if constexpr (Scheduler::kIsGrouped) await_barriers(params);
    const Scheduler scheduler(params, shared.scheduler);
    if constexpr (!Scheduler::kIsGrouped) await_barriers(params);
    return scheduler;
  }

  __device__ static void load_scales(const Params& params, SharedStorage& shared) {
    const uint32_t thread = threadIdx.x - ptx::kWarpSize;
    Scheduler scheduler = start(params, shared);
    ptx::wait_for_earlier_kernels();
    ScaleLoader for_mainloop(params, shared.mainloop.scales, thread);
    EpilogueScaleLoader for_epilogue(params, shared.epilogue, thread);
    while (!scheduler.done()) {
      const WorkTile tile = scheduler.tile();
      for_mainloop.load(tile);
      if (thread == 0) scheduler.draw();
      __syncwarp();
      uint32_t next_steps = 0;
      if constexpr (Scheduler::kBriefs) {
        scheduler.next();
        const WorkTile next = scheduler.tile();
        scheduler.brief(next, /*is_writer=*/thread == 0);
        if (!scheduler.done()) next_steps = next.k_steps();
      }
      for_epilogue.load(tile, next_steps);
      if constexpr (!Scheduler::kBriefs) scheduler.next();
    }
  }

  // For the consumers, which have nothing to do yet. In the scale warps it would delay the loads.
  __device__ static void prefetch_scales(const Params& params, const WorkTile& first,
                                         uint32_t warp) {
    if (warp == 0) {
      EpilogueScaleLoader::prefetch(params, first, ptx::lane_index());
    } else if (warp <= kScaleWarps) {
      ScaleLoader::prefetch(params, first, (warp - 1) * ptx::kWarpSize + ptx::lane_index());
    }
    __syncwarp();
  }

  __device__ static void help(const Params& params, SharedStorage& shared, uint32_t warp) {
    if constexpr (Producer::kHelperWarps > 0) {
      Producer::help(params, shared.of_producer(), shared.scheduler, warp % kWarpgroupWarps);
    } else if constexpr (Mainloop::kHelperWarps > 0) {
      Mainloop::help(params, shared.of_producer(), shared.mainloop,
                     Scheduler(params, shared.scheduler));
    }
  }

  // The last tile of a matrix or an expert often has no rows for the second warpgroup.
  __device__ static bool has_rows(const OutputTile& tile, uint32_t warp) {
    if constexpr (!Mainloop::kCanSkip) return true;
    return ptx::uniform(tile.row + warp / kWarpgroupWarps * ptx::kWgmmaRows < tile.row_end);
  }

  // A call would serialize the wgmmas, and nvcc would not inline the longest mainloops by itself.
  __device__ __forceinline__ static void consume(const Params& params, SharedStorage& shared,
                                                 uint32_t warp) {
    constexpr bool kIsPingPong = Shape::kTilesInFlight > 1;
    Scheduler scheduler = start(params, shared);
    if constexpr (Shape::kPrefetchesScales) prefetch_scales(params, scheduler.tile(), warp);
    Epilogue epilogue(params, shared.of_epilogue(), warp);
    if (kIsPingPong && warp >= Shape::kTileWarps) scheduler.next();
    // The mainloop waits for its first stage as it is made. What comes before that is free, whereas
    // afterwards each first use of a parameter or of code would keep the tensor cores waiting.
    WorkTile tile = scheduler.tile();
    bool is_wanted = has_rows(tile, warp);
    Mainloop mainloop(params, shared.of_producer(), shared.mainloop, warp);
    if constexpr (Mainloop::kOverlapsEpilogue) {
      // An epilogue runs behind the first wgmmas of the next tile. ptxas would serialize those if
      // they were in flight across the loop's back edge, so they come first in its body.
      enum class Owed : uint32_t { nothing, skip, run } owed = Owed::nothing;
      typename Shape::Accumulators acc;
      while (true) {
        mainloop.start();
        if (owed != Owed::nothing) {
          owed == Owed::run ? epilogue.run(acc, mainloop.row_scales()) : epilogue.skip();
          tile = scheduler.next_as_briefed();
          if (scheduler.done()) break;
          is_wanted = has_rows(tile, warp);
        }
#pragma unroll
        for (float& value : acc) value = 0;
        owed = Owed::skip;
        if (is_wanted) {
          mainloop.run(acc, tile);
          if (scheduler.template fix_up<Mainloop::kIsBankSensitive>(acc, warp)) owed = Owed::run;
        } else if constexpr (Mainloop::kCanSkip) {
          mainloop.cancel();
          mainloop.skip(tile);
        }
      }
      mainloop.cancel();
    } else {
      while (!scheduler.done()) {
        typename Shape::Accumulators acc{};
        if (is_wanted) {
          mainloop.run(acc, tile);
          scheduler.template fix_up<Mainloop::kIsBankSensitive>(acc, warp)
              ? epilogue.run(acc, mainloop.row_scales())
              : epilogue.skip();
        } else if constexpr (Mainloop::kCanSkip) {
          mainloop.skip(tile);
          epilogue.skip();
        }
        if constexpr (Scheduler::kBriefs) {
          tile = scheduler.next_as_briefed();
        } else {
          scheduler.next();
          if (kIsPingPong && !scheduler.done()) scheduler.next();
          if (scheduler.done()) break;
          tile = scheduler.tile();
        }
        is_wanted = has_rows(tile, warp);
      }
    }
    epilogue.drain();
  }
};

}  // namespace mirgemm::sm90
