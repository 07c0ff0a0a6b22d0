// The epilogue where w is wgmma's operand A, so that the accumulators have to be transposed.
//
// A large 16-bit tile is staged whole, and TMA drains it under the next K loop, for the reason that
// store_warp.cuh gives. Threads store any other tile, a fragment at a time. If the cluster has
// split K, it first adds up its accumulators.
#pragma once

#include "ptx/stmatrix.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/epilogue/cluster_reduction.cuh"
#include "sm90/epilogue/store_warp.cuh"

namespace mirgemm::sm90 {

// `Op` is what happens to an accumulator. kIsBankSensitive is the mainloop's.
template <typename Scheduler, typename Op, EpilogueLayout kLayout, bool kIsBankSensitive>
class SwapABEpilogue {
  using Shape = typename Scheduler::Shape;
  using Accumulators = typename Shape::Accumulators;
  using Fragment = OutputFragment<Shape>;
  using Stores = StoreWarp<Shape, kLayout.has_store_warp>;

  static constexpr bool kHasTmaStore = kLayout.has_tma_store;
  static constexpr int kStoreRows = kLayout.store_rows;

 public:
  static constexpr int kWarps = kLayout.has_store_warp ? 1 : 0;  // that call store_staged()

  using Buffers = uint8_t[Shape::kConsumerWarps][kLayout.staging_atoms][kAtomBytes];

  struct State : Stores::State {
    uint64_t reduction_full;
  };

  template <int kThreads>
  using Loader = EpilogueLoader<Shape, Op, NoFusion, kLayout.has_store_warp, kThreads>;

  __device__ static void init(State& state, uint32_t loader_threads) {
    state.init(loader_threads);
    if (Scheduler::kSplitsK) cuda::ptx::mbarrier_init(&state.reduction_full, 1);
  }

  __device__ static void store_staged(const Params& params, Shared<SwapABEpilogue> shared) {
    Stores::run(params, shared.state, /*boxes=*/1, [&](uint32_t warpgroup, uint32_t /*box*/) {
      return StagedBox{.source = shared.buffers[warpgroup * kWarpgroupWarps],
                       .row = 0,
                       .col = warpgroup * ptx::kWgmmaRows};
    });
  }

  __device__ SwapABEpilogue(const Params& params, Shared<SwapABEpilogue> shared, uint32_t warp)
      : params_(params),
        shared_(shared),
        pipeline_(shared.state.barriers),
        store_warp_(shared.state),
        warp_(warp) {
    if constexpr (kHasTmaStore) prefetch_output_maps<Shape>(params);
  }

  // `computed` is the row scales of x, if they come from the producer.
  __device__ void run(const Accumulators& acc, auto computed) {
    pipeline_.consumer_wait();
    const OutputTile tile = operands().tile;
    const float* x_scales = row_scales(computed);
    store_warp_.await_staging();
    const auto finish = [&](const Fragment& fragment, FragmentPlace place, void* atom) {
      fragment.template finished<Op>(place, operands(), x_scales).store(params_, place, tile, atom);
    };
    if (Scheduler::kSplitsK && params_.scheduler.split.parts() > 1) {
      const ClusterReduction<Shape, kIsBankSensitive> reduction(
          params_, shared_.buffers[0][0], &shared_.state.reduction_full, warp_, tile);
      reduction.send(acc);
      reduction.receive(finish);
    } else if (!kHasTmaStore || !Shape::result_of(params_, tile).has_map) {
      // Where this is only the fallback, unrolling it would double the kernel's code.
#pragma unroll(kHasTmaStore ? 1 : Fragment::kDown)
      for (uint32_t down = 0; down < Fragment::kDown; ++down) {
        if (down > 0 && tile.row + down * kFragmentRows >= tile.row_end) break;
        finish(Fragment::of(acc, down), {down, warp_}, shared_.buffers[warp_]);
      }
    } else if (params_.epilogue.y_type == DType::bf16) {
      store_by_tma<DType::bf16>(acc, tile, x_scales);
    } else {
      store_by_tma<DType::f16>(acc, tile, x_scales);
    }
    pipeline_.consumer_release();
  }

  // For a tile that this warpgroup does not finish.
  __device__ void skip() {
    pipeline_.consumer_wait();
    store_warp_.skip(warp_);
    pipeline_.consumer_release();
  }

  // Waits until TMA has read what this thread asked it to store.
  __device__ static void drain() {
    if constexpr (kHasTmaStore) ptx::drain_stores();
  }

 private:
  __device__ const EpilogueOperands<Shape>& operands() const { return shared_.state.stages[0]; }

  __device__ const float* row_scales(NotComputed) const { return operands().x_scales; }
  __device__ const float* row_scales(const float* computed) const { return computed; }

  template <DType kOut>
  __device__ void store_by_tma(const Accumulators& acc, const OutputTile& tile,
                               const float* x_scales) {
#pragma unroll
    for (int top = 0; top < Shape::kM; top += kStoreRows)
      store_rows<kOut>(acc, tile, x_scales, top);
  }

  // A warpgroup's 64 columns of y make one swizzled panel.
  template <DType kOut>
  __device__ void store_rows(const Accumulators& acc, const OutputTile& tile, const float* x_scales,
                             uint32_t top) {
    namespace cp = cuda::ptx;
    const uint32_t warpgroup = warp_ / kWarpgroupWarps;
    const uint32_t lane = ptx::lane_index();
    uint8_t* panel = shared_.buffers[warpgroup * kWarpgroupWarps][0];
    [[maybe_unused]] uint8_t* own_row =
        panel +
        swizzled_offset(lane / 16 * kAtomRows + lane % kAtomRows,
                        (warp_ % kWarpgroupWarps * 2 + lane / kAtomRows % 2) * kVectorBytes);
    const bool is_handed_over = store_warp_.takes_tile();
    if (!is_handed_over) {
      drain();
      ptx::sync_warpgroup(warpgroup);
    }
#pragma unroll
    for (uint32_t row = 0; row < kStoreRows; row += kFragmentRows) {
      const uint32_t down = (top + row) / kFragmentRows;
      const Fragment fragment =
          Fragment::of(acc, down).template finished<Op>({down, warp_}, operands(), x_scales);
      const auto packed = [&](int i, int next) {
        return ptx::pack<kOut>(fragment.values[i], fragment.values[next]);
      };
      if constexpr (Shape::kWIsTransposed) {  // a thread's two columns are neighbours already
        const uint32_t col = warp_ % kWarpgroupWarps * kWarpRows + Fragment::col_of(0);
#pragma unroll
        for (const int i : {0, 1, 4, 5}) {
          const uint32_t offset = swizzled_offset(Fragment::row_of(i), col * bytes_of(kOut));
          *reinterpret_cast<uint32_t*>(panel + row * kSwizzleBytes + offset) = packed(i, i + 2);
        }
      } else {
        ptx::stmatrix_x4_transposed(own_row + row * kSwizzleBytes, packed(0, 1), packed(2, 3),
                                    packed(4, 5), packed(6, 7));
      }
    }
    if (is_handed_over) return store_warp_.hand_over(warp_, /*has_results=*/true);
    cp::fence_proxy_async(cp::space_shared);
    ptx::sync_warpgroup(warpgroup);
    if (warp_ % kWarpgroupWarps == 0 && ptx::elect_one()) {
      store_box<Shape>(params_, tile, Shape::result_of(params_, tile),
                       {.source = panel, .row = top, .col = warpgroup * ptx::kWgmmaRows});
      cp::cp_async_bulk_commit_group();
    }
  }

  const Params& params_;
  Shared<SwapABEpilogue> shared_;
  PipelineState<1> pipeline_;
  Stores store_warp_;
  uint32_t warp_;
};

}  // namespace mirgemm::sm90
