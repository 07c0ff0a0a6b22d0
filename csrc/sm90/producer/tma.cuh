// The TMA producer: one thread keeps a pipeline of stages filled, each with a K step of x and w.
//
// A stage is full once its bytes have arrived. It is empty once every warp that reads it has
// released it, in both blocks of a pair. Consumers wait one stage ahead, so a last stage follows
// the last K step, and holds nothing.
//
// The other producers derive from this one, and leave one operand to their helper warps.
#pragma once

#include "ptx/grid_dependency.cuh"
#include "sm90/producer/layout.h"
#include "sm90/producer/operand_loader.cuh"

namespace mirgemm::sm90 {

enum class TmaLoads : uint8_t { both, only_x, only_w };

template <typename Scheduler, ProducerLayout kLayout, TmaLoads kLoads = TmaLoads::both>
class TmaProducer {
 public:
  using Shape = typename Scheduler::Shape;

  static constexpr int kStages = kLayout.stages;
  static constexpr int kHelperWarps = kLayout.helper_warps;
  static constexpr int kLoadingThreads = 1;  // that follow the scheduler in load()
  static constexpr bool kTakesTransposed = kLayout.takes_transposed;

  // For StageReader. One lane can release a stage for its warp, unless the warp's threads read what
  // other threads wrote: only a lane's own arrival orders its reads before the next write.
  static constexpr bool kEveryLaneReleases = false;
  static constexpr bool kReadersFence = false;  // between thread writes and their wgmmas

  // A tile of x is this many panels of 128-byte rows, side by side along K.
  static constexpr int kXPanels = Shape::kK * bytes_of(Shape::kXType) / kSwizzleBytes;
  static constexpr int kXPanelBytes = Shape::kM * kSwizzleBytes;
  static constexpr int kWRowBytes = Shape::kK * bytes_of(Shape::kWType);
  static_assert(kWRowBytes == kSwizzleBytes || (kWRowBytes == kSwizzleBytes / 2 && kXPanels == 1));

  static constexpr bool kStagesHoldX = kLayout.x_rows > 0;

  struct StageOfBoth {
    uint8_t x[kXPanels][kXPanelBytes];
    uint8_t w[Shape::kN * kWRowBytes];
  };

  struct StageOfW {
    uint8_t w[Shape::kN * kWRowBytes];
  };

  using Stage = std::conditional_t<kStagesHoldX, StageOfBoth, StageOfW>;

  using Buffers = Stage[kStages];

  struct State {
    PipelineBarriers<kStages> barriers;
  };

  __device__ static void init(const Params& params, State& state, uint32_t reading_warps) {
    state.barriers.init(1, reading_warps * params.sharing_blocks);
  }

  // The scales of x, where a producer computes them: of each row, and of each row in one stage.
  __device__ static NotComputed row_scales(const auto& /*state*/) { return {}; }
  __device__ static NotComputed step_scales(const auto& /*state*/, uint32_t /*stage*/) {
    return {};
  }

  // For a whole warp, of which one thread stays. `await_barriers` returns once they are made.
  //
  // Where an SM has room for only one block, each instruction up to the first load delays the whole
  // call by some ten cycles. So all that can be is worked out before that wait, and only once.
  template <typename Derived>
  __device__ static void load(const Params& params, Shared<Derived> shared,
                              typename Scheduler::State& work, auto await_barriers) {
    if constexpr (Scheduler::kIsGrouped) {
      prefetch_grouped_maps(params);
      await_barriers();
      // The scheduler counts only one thread among its followers.
      if (!ptx::elect_one()) return;
    }
    PipelineState pipeline(shared.state.barriers);
    Scheduler scheduler(params, work);
    WorkTile tile = scheduler.tile();
    Loaders loaders(params, tile);
    if constexpr (!Scheduler::kIsGrouped) {
      if (ptx::elect_one()) prefetch(params, loaders, tile);
      await_barriers();
      if (!ptx::elect_one()) return;
    }
    ptx::wait_for_earlier_kernels();

    while (!scheduler.done()) {
      // In two runs of steps: even a predicated arrival in the loop costs small tiles 3%.
      uint32_t step = tile.k_begin;
#pragma unroll 1
      for (uint32_t stop = scheduler.asking_step(tile);; step = stop, stop = tile.k_end) {
        load_steps(params, shared.buffers, loaders, {step, stop, tile.k_end}, pipeline);
        if (stop == tile.k_end) break;
        scheduler.ask_for_next();
      }
      scheduler.next_alone();
      if (!scheduler.done()) {
        tile = scheduler.tile();
        loaders = Loaders(params, tile);
      }
    }
    // Any sooner, the next kernel's prefetch would compete with these loads instead of following
    // them.
    ptx::let_next_kernel_start();

    pipeline.producer_acquire();
    cuda::ptx::mbarrier_arrive(pipeline.full());

    // A peer's consumers release our stages too, so the block must outlive their last arrival.
    if (params.sharing_blocks == 1) return;
    for (int stage = 0; stage < kStages; ++stage, pipeline.advance()) pipeline.producer_acquire();
  }

 protected:
  static constexpr bool kCanMulticast = kLayout.can_multicast;
  static constexpr uint32_t kXPanelWidth = kTakesTransposed ? panel_width(Shape::kXType) : 0;
  static constexpr uint32_t kWPanelWidth =
      kTakesTransposed || Shape::kWIsTransposed ? panel_width(Shape::kWType) : 0;

  using WLoader =
      std::conditional_t<kLoads == TmaLoads::only_x, NoLoader,
                         std::conditional_t<Shape::kIsGated, GatedLoader<Shape::kN, kWRowBytes>,
                                            OperandLoader<Shape::kN, kWRowBytes, kWPanelWidth>>>;

  // For one output tile.
  struct Loaders {
    __device__ Loaders(const Params& params, const OutputTile& tile)
        : x(params.maps.x, params.producer.x_form, tile.batch, x_rows(params, tile), tile.row,
            Shape::kSwapAB && is_paired(params)),
          w(w_loader(params, tile)) {}

    template <typename Loader>
    __device__ static Loader loader_of(const Params& params, const OutputTile& tile,
                                       uint32_t weight) {
      return Loader(params.maps.w[weight], params.producer.w_form,
                    Scheduler::kIsGrouped ? tile.expert : tile.batch,
                    params.producer.w_rows[Shape::weight_of(tile)], tile.col,
                    !Shape::kSwapAB && is_paired(params) && !is_folded(params, tile));
    }

    __device__ static WLoader w_loader(const Params& params, const OutputTile& tile) {
      if constexpr (Shape::kIsGated) {
        using Half = typename WLoader::Half;
        return {loader_of<Half>(params, tile, 0), loader_of<Half>(params, tile, 1)};
      } else {
        return loader_of<WLoader>(params, tile, Shape::weight_of(tile));
      }
    }

    __device__ static bool is_paired(const Params& params) {
      return kCanMulticast && params.sharing_blocks > 1;
    }

    // There each block loads its own weights.
    __device__ static bool is_folded(const Params& params, const OutputTile& tile) {
      return Shape::kCanFold && params.scheduler.fold.is_at(tile.row / (2 * Shape::kM));
    }

    // There cannot be a tensor map for each expert's edge. So an expert gets half a tile or a whole
    // one, with whatever rows follow its own.
    __device__ static uint32_t x_rows(const Params& params, const OutputTile& tile) {
      if (!Scheduler::kIsGrouped) return params.m;
      return tile.row + round_up(tile.row_end - tile.row, Shape::kM / 2);
    }

    __device__ void prefetch_maps() const {
      x.prefetch_map();
      w.prefetch_map();
    }

    std::conditional_t<kLoads == TmaLoads::only_w, NoLoader,
                       OperandLoader<Shape::kM, kSwizzleBytes, kXPanelWidth>>
        x;
    WLoader w;
  };

  // Memory would idle from the last load of the kernel before until this one may load. So the first
  // weights go to L2 meanwhile, which is safe even if that kernel is still writing them.
  __device__ static void prefetch(const Params& params, const Loaders& loaders,
                                  const WorkTile& tile) {
    loaders.prefetch_maps();
    const auto [steps, turns, turn_shift] = params.producer.prefetch;
    const uint32_t first = tile.k_begin + (tile.row / Shape::kM >> turn_shift);
    const uint32_t end = tile.k_begin + min(tile.k_steps(), steps);
#pragma unroll 1
    for (uint32_t step = first; step < end; step += turns) loaders.w.prefetch(step * Shape::kK);
  }

  // Which weights come first is not known yet, but their maps are.
  __device__ static void prefetch_grouped_maps(const Params& params) {
    if (!ptx::elect_one()) return;
    for (const uint32_t rows : {Shape::kM / 2, Shape::kM})
      Loaders(params, {.row_end = rows}).prefetch_maps();
  }

  struct Steps {
    uint32_t begin;
    uint32_t end;
    uint32_t tile_end;
  };

  // One thread among busy warps takes about eight cycles for an instruction and forty for a branch,
  // and a small tile's K step lasts only 250. So every choice is made outside the loop.
  __device__ static void load_steps(const Params& params, Buffers& stages, const Loaders& loaders,
                                    Steps steps, PipelineState<kStages>& pipeline) {
    const auto run = [&]<bool kMulticasts>(std::bool_constant<kMulticasts>) {
      params.producer.reads_w_once
          ? load_steps<kMulticasts, true>(stages, loaders, steps, pipeline)
          : load_steps<kMulticasts, false>(stages, loaders, steps, pipeline);
    };
    if constexpr (kCanMulticast) {
      if (loaders.x.multicasts() || loaders.w.multicasts()) return run(std::true_type{});
    }
    run(std::false_type{});
  }

  template <bool kMulticasts, bool kReadsWOnce>
  __device__ static void load_steps(Buffers& stages, const Loaders& loaders, Steps steps,
                                    PipelineState<kStages>& pipeline) {
    namespace cp = cuda::ptx;
    [[maybe_unused]] constexpr ptx::LoadMode kXMode{.to_pair = kMulticasts && Shape::kSwapAB};
    constexpr ptx::LoadMode kWMode{.to_pair = kMulticasts && !Shape::kSwapAB,
                                   .is_once = kReadsWOnce};
#pragma unroll 1
    for (uint32_t step = steps.begin; step < steps.end; ++step) {
      Stage& stage = stages[pipeline.stage()];
      const uint32_t k = step * Shape::kK;
      pipeline.producer_acquire();
      cp::mbarrier_arrive_expect_tx(cp::sem_release, cp::scope_cta, cp::space_shared,
                                    pipeline.full(),
                                    loaders.x.bytes() * kXPanels + loaders.w.bytes());
      loaders.w.template load<kWMode>(stage.w, k, pipeline.full());
      if constexpr (kStagesHoldX) {
#pragma unroll
        for (int panel = 0; panel < kXPanels; ++panel) {
          loaders.x.template load<kXMode>(stage.x[panel], k + panel * (Shape::kK / kXPanels),
                                          pipeline.full());
        }
      }
      // Three stages do not cover the latency of memory, so w is fetched into L2 further ahead.
      if (kStages == 3 && step + 2 < steps.tile_end) loaders.w.prefetch(k + 2 * Shape::kK);
      pipeline.advance();
    }
  }
};

}  // namespace mirgemm::sm90
