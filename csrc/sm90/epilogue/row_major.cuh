// The epilogue where x is wgmma's operand A, so that the accumulators lie as y does. The tensor
// cores idle meanwhile, so each pass over the accumulators runs only if the call needs it.
//
// Results go through staging memory, in swizzled panels that are 128 bytes wide. A 16-bit tile is
// staged whole, and TMA drains it under the next K loop, for the reason that store_warp.cuh gives.
// Issuing a TMA store holds a warp up, so one store covers a warpgroup's rows, unless they may
// belong to several experts.
#pragma once

#include "ptx/convert.cuh"
#include "ptx/stmatrix.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/epilogue/layout.h"
#include "sm90/epilogue/store_warp.cuh"

namespace mirgemm::sm90 {

// `Op` is what happens to an accumulator, and `Fusion` what follows. kIsBankSensitive is the
// mainloop's.
template <typename Scheduler, typename Op, typename Fusion, EpilogueLayout kLayout,
          bool kIsBankSensitive>
class RowMajorEpilogue {
  using Shape = typename Scheduler::Shape;
  using Operands = EpilogueOperands<Shape>;
  using WarpTile = typename Shape::WarpTile;
  using Stores = StoreWarp<Shape, kLayout.has_store_warp>;
  static constexpr bool kIsPingPong = Shape::kTilesInFlight > 1;

 public:
  static constexpr int kWarps = kLayout.has_store_warp ? 1 : 0;  // that call store_staged()

  using Buffers = uint8_t[Shape::kConsumerWarps][kLayout.staging_atoms][kAtomBytes];
  using State = typename Stores::State;

  template <int kThreads>
  using Loader = EpilogueLoader<Shape, Op, Fusion, kLayout.has_store_warp, kThreads>;

  __device__ static void init(State& state, uint32_t loader_threads) { state.init(loader_threads); }

  __device__ static void store_staged(const Params& params, Shared<RowMajorEpilogue> shared) {
    const bool has_codes = Fusion::kExists && is_fp8(params.epilogue.y_type);
    using Halves = Panels<DType::bf16>;
    using Codes = Panels<DType::e4m3>;
    const auto box_of = [&](uint32_t warpgroup, uint32_t panel) {
      return StagedBox{
          .source = staging(shared, warpgroup * kWarpgroupWarps, panel),
          .row = warpgroup * ptx::kWgmmaRows,
          .col = static_cast<uint32_t>(has_codes ? Codes::col(panel) : Halves::col(panel))};
    };
    Stores::run(params, shared.state, has_codes ? Codes::kCount : Halves::kCount, box_of);
  }

  __device__ RowMajorEpilogue(const Params& params, Shared<RowMajorEpilogue> shared, uint32_t warp)
      : params_(params),
        shared_(shared),
        pipeline_(shared.state.barriers),
        store_warp_(shared.state),
        warp_(warp) {
    prefetch_output_maps<Shape>(params);
    if (kIsPingPong && warp >= Shape::kTileWarps) pipeline_.advance();
  }

  __device__ void run(typename Shape::Accumulators& acc, NotComputed /*x_scales*/) {
    if constexpr (kIsBankSensitive && Scheduler::kIsGrouped) fix_banks(acc);
    pipeline_.consumer_wait();
    const Operands& operands = shared_.state.stages[pipeline_.stage()];
    const OutputTile tile = operands.tile;
    store_warp_.await_staging();
    const auto panels = [&](int panel) { return staging(panel); };
    if constexpr (Fusion::kStagedPanels > 0) {
      static_assert(Fusion::kStagedPanels <= kStagingPanels);
      if (Fusion::has_residual(params_)) {
        drain();
        sync_store_warps();
        Fusion::start_loading(params_, tile.row + first_row(0), tile.col, panels);
      }
    }
#pragma unroll
    for (int i = 0; i < Shape::kWarpTiles; ++i) {
      if constexpr (Op::kHasOperands) {
        if (may_apply()) apply(Shape::warp_tile(acc, i), operands, first_row(i));
      }
    }
    const bool is_handed_over = store_warp_.takes_tile();
    pipeline_.consumer_release();
    if (kIsPingPong) pipeline_.advance();

#pragma unroll
    for (int i = 0; i < Shape::kWarpTiles; ++i) {
      const OutputTile own{
          .row = ptx::uniform(tile.row) + first_row(i),
          .col = ptx::uniform(tile.col),
          .batch = is_fp8(Shape::kWType) ? 0 : ptx::uniform(tile.batch),
          .weight = Shape::kTakesSiblings ? ptx::uniform(tile.weight) : 0,
          .row_end = Scheduler::kIsGrouped ? ptx::uniform(tile.row_end) : params_.m};
      Fusion::run(params_, Shape::warp_tile(acc, i), own, panels);
      is_handed_over ? hand_over(Shape::warp_tile(acc, i)) : store(Shape::warp_tile(acc, i), own);
    }
  }

  // For a tile that this warpgroup does not finish.
  __device__ void skip() {
    pipeline_.consumer_wait();
    store_warp_.skip(warp_);
    pipeline_.consumer_release();
  }

  __device__ static void drain() { ptx::drain_stores(); }

 private:
  static constexpr int kStoreWarps = kLayout.store_rows / kWarpRows;
  static constexpr int kPanelBytes = kWarpRows * kSwizzleBytes;  // of one warp
  static constexpr int kStagingPanels = kLayout.staging_atoms * kAtomBytes / kPanelBytes;

  // Of one of this warp's warp tiles, within the block's tile.
  __device__ uint32_t first_row(int warp_tile) const {
    return warp_tile * ptx::kWgmmaRows +
           (kIsPingPong ? warp_ % kWarpgroupWarps : warp_) * kWarpRows;
  }

  __device__ void sync_store_warps() const {
    kStoreWarps == 1 ? __syncwarp() : ptx::sync_warpgroup(warp_ / kWarpgroupWarps);
  }

  // A last panel that would reach into the next tile steps back, and repeats a few columns.
  template <DType kOut>
  struct Panels {
    static constexpr int kCols = std::min(kSwizzleBytes / bytes_of(kOut), Shape::kOutCols);
    static constexpr int kCount = ceil_div(Shape::kOutCols, kCols);

    __device__ static int col(int panel) { return min(panel * kCols, Shape::kOutCols - kCols); }
  };

  // Calls update(accumulator, the value of its column, 0 or 1 for its row).
  template <typename Update>
  __device__ static void for_each(WarpTile& acc, const float* columns, Update update) {
#pragma unroll
    for (int i = 0; i < Shape::kN / 2; i += 4) {
      const float2 pair = reinterpret_cast<const float2*>(columns)[i + ptx::lane_index() % 4];
#pragma unroll
      for (int j = 0; j < 4; ++j) update(acc[i + j], j % 2 == 0 ? pair.x : pair.y, j / 2);
    }
  }

  // The hint moves that code out of the way. Jumping over it costs a tile some 150 cycles.
  __device__ bool may_apply() const {
    const EpilogueParams& call = params_.epilogue;
    return !kLayout.is_mostly_bare || __builtin_expect(call.has_scales | call.has_bias, false);
  }

  __device__ void apply(WarpTile& acc, const Operands& operands, uint32_t first_row) const {
    const EpilogueParams& call = params_.epilogue;
    const auto x_scales = [&]() -> float2 {
      const float* rows = operands.x_scales + first_row + ptx::lane_index() / 4;
      return {rows[0], rows[kAtomRows]};
    };
    if (call.has_column_scales) {
      const float2 x = x_scales();
      for_each(acc, operands.w_scales, [&](float& value, float w, int half) {
        value = Op::scale(value, w, half == 0 ? x.x : x.y);
      });
    } else if (call.has_scales) {
      const float2 x = x_scales();
      const float w = operands.w_scales[0];
#pragma unroll
      for (int i = 0; i < Shape::kN / 2; ++i)
        acc[i] = Op::scale(acc[i], w, i / 2 % 2 == 0 ? x.x : x.y);
    }
    if (call.has_bias) {
      for_each(acc, operands.bias,
               [](float& value, float bias, int) { value = Op::add_bias(value, bias); });
    }
  }

  __device__ static uint8_t* staging(Shared<RowMajorEpilogue> shared, uint32_t warp, int panel) {
    const uint32_t member = warp % kStoreWarps;
    return shared.buffers[warp - member][0] +
           (panel % kStagingPanels * kStoreWarps + member) * kPanelBytes;
  }

  __device__ uint8_t* staging(int panel) const { return staging(shared_, warp_, panel); }

  // A vector store fixes which of the two register banks each accumulator is in, and wgmma puts its
  // partial accumulator in the same one. A promotion with a scale then has a bank conflict, which
  // two scalar stores avoid.
  __device__ static void store_pair(void* place, const float* values) {
    if constexpr (kIsBankSensitive) {
      static_cast<volatile float*>(place)[0] = values[0];
      static_cast<volatile float*>(place)[1] = values[1];
    } else {
      *static_cast<float2*>(place) = {values[0], values[1]};
    }
  }

  // Left to itself, ptxas may still choose that bank. Vector stores of exchanged neighbours rule it
  // out, even though they never run. Stream-K's stores do the same for the kernels that have it.
  __device__ void fix_banks(const typename Shape::Accumulators& acc) const {
    if (params_.k != 0) return;
#pragma unroll
    for (int i = 0; i < Shape::kAccumulators; i += 4) {
      reinterpret_cast<float4*>(staging(0))[i / 4] = {acc[i + 1], acc[i], acc[i + 3], acc[i + 2]};
    }
  }

  template <DType kOut>
  __device__ static void fill(uint8_t* staging, const WarpTile& acc, int panel) {
    // The compiler does not move a shuffle. A fused kernel has no registers in which to keep the
    // addresses of all of y's types from tile to tile.
    const uint32_t lane = Fusion::kExists ? ptx::pinned(ptx::lane_index()) : ptx::lane_index();
    const float* first = acc + Panels<kOut>::col(panel) / 2;
    if constexpr (kOut == DType::f32) {
#pragma unroll
      for (int i = 0; i < Panels<kOut>::kCols / 2; i += 2) {
        const uint32_t row = lane / 4 + i / 2 % 2 * kAtomRows;
        const uint32_t byte = (i / 4 * 4 + lane % 4) * sizeof(float2);
        store_pair(staging + swizzled_offset(row, byte), first + i);
      }
    } else if constexpr (is_fp8(kOut)) {
#pragma unroll
      for (int i = 0; i < Panels<kOut>::kCols / 2; i += 2) {
        const uint32_t row = lane / 4 + i / 2 % 2 * kAtomRows;
        const uint32_t byte = (i / 4 * 4 + lane % 4) * sizeof(uint16_t);
        *reinterpret_cast<uint16_t*>(staging + swizzled_offset(row, byte)) =
            ptx::pack<kOut>(first[i], first[i + 1]);
      }
    } else {
      const auto packed = [&](int i) { return ptx::pack<kOut>(first[i], first[i + 1]); };
#pragma unroll
      for (int i = 0; i < Panels<kOut>::kCols / 2; i += 8) {
        const uint32_t byte = (i / 4 + lane / kWarpRows) * kVectorBytes;
        ptx::stmatrix_x4(staging + swizzled_offset(lane % kWarpRows, byte), packed(i),
                         packed(i + 2), packed(i + 4), packed(i + 6));
      }
    }
  }

  // Calls visit.operator()<y's type>().
  __device__ void with_y_type(auto visit) const {
    const DType type = params_.epilogue.y_type;
    if constexpr (Fusion::kExists && Shape::kOutCols % kFusedGroup == 0) {
      if (type == DType::e4m3) return visit.template operator()<DType::e4m3>();
    }
    if (type == DType::bf16) return visit.template operator()<DType::bf16>();
    if (type == DType::f16) return visit.template operator()<DType::f16>();
    visit.template operator()<DType::f32>();
  }

  __device__ void hand_over(const WarpTile& acc) {
    with_y_type([&]<DType kOut>() {
      if constexpr (kOut != DType::f32) {
#pragma unroll
        for (int panel = 0; panel < Panels<kOut>::kCount; ++panel)
          fill<kOut>(staging(panel), acc, panel);
      }
    });
    store_warp_.hand_over(warp_, /*has_results=*/true);
  }

  __device__ void store(const WarpTile& acc, OutputTile tile) const {
    if (tile.row - warp_ % kStoreWarps * kWarpRows >= tile.row_end) return;
    const Result y = Shape::result_of(params_, tile);
    if constexpr (!Fusion::kExists) {
      if (!y.has_map) return store_by_threads(acc, tile, y);
    }
    with_y_type([&]<DType kOut>() {
      if constexpr (Scheduler::kIsGrouped) {
        if (tile.row_end - tile.row < kWarpRows) return store_last_rows<kOut>(acc, tile, y);
      }
      store_by_tma<kOut>(acc, tile, y);
    });
  }

  template <DType kOut>
  __device__ void store_by_tma(const WarpTile& acc, OutputTile tile, Result y) const {
    namespace cp = cuda::ptx;
    using Panels = Panels<kOut>;
    // The first panels leave while the others are filled.
    constexpr bool kReuses = Scheduler::kIsGrouped && Panels::kCount > kStagingPanels;
    constexpr int kBatch = kStagingPanels % 2 == 0 && !kReuses ? 2 : 1;
#pragma unroll
    for (int first = 0; first < Panels::kCount; first += kBatch) {
      const int end = min(first + kBatch, Panels::kCount);
      if (first == 0 || first >= kStagingPanels) {
        first == 0 ? drain() : ptx::drain_stores<kStagingPanels / kBatch - 1>();
        sync_store_warps();
      }
#pragma unroll
      for (int panel = first; panel < end; ++panel) fill<kOut>(staging(panel), acc, panel);
      cp::fence_proxy_async(cp::space_shared);
      sync_store_warps();
      if (warp_ % kStoreWarps == 0 && ptx::elect_one()) {
#pragma unroll
        for (int panel = first; panel < end; ++panel) {
          // As store_box, without its clamp of rows. That is not needed here, and makes ptxas move
          // the K loop's descriptors out of uniform registers.
          const uint32_t col = min(tile.col + Panels::col(panel), y.n);
          const ptx::Corner corner(col, tile.row, tile.batch);
          cp::cp_async_bulk_tensor(cp::space_global, cp::space_shared, &params_.maps.y[tile.weight],
                                   corner.coordinates, staging(panel));
        }
        cp::cp_async_bulk_commit_group();
      }
    }
  }

  // Threads store an expert's last rows, as TMA would stop only at the end of y.
  template <DType kOut>
  __device__ void store_last_rows(const WarpTile& acc, OutputTile tile, Result y) const {
    using Pair = std::conditional_t<kOut == DType::f32, float2,
                                    std::conditional_t<is_fp8(kOut), uint16_t, uint32_t>>;
    const uint32_t col = tile.col + ptx::lane_index() % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t row = tile.row + half * kAtomRows + ptx::lane_index() / 4;
      if (row >= tile.row_end) return;
      Pair* pairs = static_cast<Pair*>(y.data) + params_.y_index(y, 0, row, col) / 2;
#pragma unroll
      for (int i = 0; i < Shape::kOutCols / 2; i += 4) {
        if (col + 2 * i >= y.n) continue;
        const float* values = acc + i + half * 2;
        if constexpr (kOut == DType::f32) {
          store_pair(pairs + i, values);
        } else {
          pairs[i] = ptx::pack<kOut>(values[0], values[1]);
        }
      }
    }
  }

  // For an N that leaves the rows of y unaligned, and for tiles narrower than a panel.
  __device__ void store_by_threads(const WarpTile& acc, OutputTile tile, Result y) const {
    if (tile.row >= tile.row_end) return;
    const bool is_wide = params_.epilogue.y_type == DType::f32;
    const int value_bytes = is_wide ? sizeof(float) : sizeof(uint16_t);
    const int cols = is_wide ? Panels<DType::f32>::kCols : Panels<DType::f16>::kCols;
    __syncwarp();  // or ptxas hoists this path's work, and the float32 kernels spill
#pragma unroll 1
    for (int panel = 0; panel * cols < Shape::kOutCols; ++panel) {
      const uint32_t col = tile.col + min(panel * cols, Shape::kOutCols - cols);
      if (col >= y.n) return;
      with_y_type([&]<DType kOut>() {
#pragma unroll
        for (int i = 0; i < Panels<kOut>::kCount; ++i) {
          if (i == panel) fill<kOut>(staging(0), acc, i);
        }
      });
      __syncwarp();
      uint8_t* corner = static_cast<uint8_t*>(y.data) +
                        params_.y_index(y, tile.batch, tile.row, col) * value_bytes;
      const int64_t pitch = int64_t{y.n} * value_bytes;
      const uint32_t rows = tile.row_end - tile.row;
      const uint32_t bytes = min(y.n - col, cols) * value_bytes;
      if (pitch % sizeof(uint32_t) == 0) {
        copy_panel<uint32_t>(corner, pitch, rows, bytes);
      } else {
        copy_panel<uint16_t>(corner, pitch, rows, bytes);
      }
      __syncwarp();
    }
  }

  // The first `bytes` of each row.
  template <typename Word>
  __device__ void copy_panel(uint8_t* corner, int64_t pitch, uint32_t rows, uint32_t bytes) const {
#pragma unroll 1
    for (uint32_t byte = ptx::lane_index() * sizeof(Word); byte < bytes;
         byte += ptx::kWarpSize * sizeof(Word)) {
      Word words[kWarpRows];
#pragma unroll
      for (int row = 0; row < kWarpRows; ++row) {
        words[row] = *reinterpret_cast<const Word*>(staging(0) + swizzled_offset(row, byte));
      }
      uint8_t* place = corner + byte;
#pragma unroll
      for (int row = 0; row < kWarpRows; ++row, place += pitch) {
        if (row < rows) *reinterpret_cast<Word*>(place) = words[row];
      }
    }
  }

  const Params& params_;
  Shared<RowMajorEpilogue> shared_;
  PipelineState<Shape::kTilesInFlight> pipeline_;
  Stores store_warp_;
  uint32_t warp_;
};

}  // namespace mirgemm::sm90
