// The mainloop for a 16-bit x of up to about 160 rows and an e4m3 w. The tensor cores convert w.
//
// A 16-bit wgmma wants two of every eight weights of a row from each thread, so threads that fetch
// them have to load them in pairs. Those loads keep shared memory from wgmma's own, and take longer
// than the product. Here an FP8 wgmma multiplies w by the identity instead. That is exact, and its
// accumulators lie just as the next wgmma's operand A must, so a thread only packs them. A NaN
// spreads along its row of w, whose results are NaN anyway. An infinity would become one, which
// rules out e5m2.
//
// A K step has a few passes. Each starts to widen the next one's weights, then starts its own
// wgmmas, and packs while those run. On an H100, widening costs a warpgroup 96 cycles for 128 of K,
// as much as 24 more rows of x. So mixed_input.cuh is faster with many rows, and has the same bits.
#pragma once

#include "ptx/convert.cuh"
#include "sm90/mainloop/promoting_swap_ab.cuh"

namespace mirgemm::sm90 {

template <typename Producer, typename Scales, Scaling kScaling, MainloopLayout kLayout>
class WideningMainloop : public MainloopBase<Scales> {
  using Shape = typename Producer::Shape;
  using Accumulators = typename Shape::Accumulators;
  using StepScales = typename Scales::StepScales;
  static_assert(Shape::kWType == DType::e4m3 && !Shape::kWIsTransposed);

  static constexpr bool kPromotes = kScaling == Scaling::k_loop;
  static constexpr bool kScalesOperand = kScaling == Scaling::operand;

 public:
  static constexpr bool kIsBankSensitive = kPromotes;

  struct State {
    alignas(kVectorBytes) uint8_t identity[kIdentitySide * kIdentitySide];  // e4m3, swizzled
    typename Scales::State scales;
  };

  __device__ static void init(State& state, uint32_t loader_threads) {
    Scales::init(state.scales, loader_threads);
  }

  __device__ WideningMainloop(const Params& params, Shared<Producer> stages, State& state,
                              uint32_t warp)
      : identity_(make_identity(state, warp)),
        stages_(params, stages, warp),
        scales_(state.scales, warp) {}

  __device__ void run(Accumulators& acc, const WorkTile& tile) {
    const uint32_t steps = tile.k_steps();
    if (steps == 0) return;
    Fragments fragments[2];
    Widened widened;
    StepScales scales;
    ptx::wgmma_fence();
    widen(widened, 0);
    if constexpr (kScalesOperand) scales = scales_.read(0, steps, NotComputed{});
    ptx::wgmma_wait<0>();
    pack(fragments[0], widened, scales, 0);

    // Scales, releases and promotion are as in mixed_input.cuh. One loop with callbacks for both
    // compiles to longer K steps, and to bank conflicts with fine-grained scales.
    uint32_t last_stage = 0;
#pragma unroll 1
    for (uint32_t step = 0; step < steps; ++step) {
      const uint32_t stage = stages_.stage();
      const ptx::TileDescriptor x = stages_.b();
      Accumulators partials[Scales::kChunks];
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int next = (pass + 1) % kPasses;
        ptx::wgmma_fence();
        widen(widened, next);
#pragma unroll
        for (int i = 0; i < kPassWgmmas; ++i) {
          const int at = pass * kPassWgmmas + i;
          ptx::wgmma<Shape::kM, Shape::kXType>(kPromotes ? partials[at / kChunkWgmmas] : acc,
                                               fragments[pass % 2][i], stages_.x_slice(x, at),
                                               !kPromotes || at % kChunkWgmmas > 0);
        }
        ptx::wgmma_commit();
        if (next == kPasses - 1) stages_.move_to_next();
        if (next == 0) {
          const uint32_t scaled_step = kScalesOperand ? step + 1 : step;
          if (Scales::StepReader::kReadsBeyond || scaled_step < steps) {
            scales = scales_.read(scaled_step, steps, NotComputed{});
          }
        }
        ptx::wgmma_wait<1>();
        if (!kPromotes && pass == 0 && step > 0) stages_.release(last_stage);
        pack(fragments[next % 2], widened, scales, next);
      }
      if constexpr (kPromotes) {
        ptx::wgmma_wait<0>();
        stages_.release(stage);
        promote_step(acc, partials, scales);
      }
      last_stage = stage;
    }
    if constexpr (!kPromotes) {
      ptx::wgmma_wait(acc);
      stages_.release(last_stage);
    }
  }

 private:
  static constexpr int kPasses = Shape::kK / kLayout.widened_k;
  static constexpr int kPassWgmmas = kLayout.widened_k / Shape::kWgmmaK;
  static constexpr int kChunkWgmmas = Shape::kK / Shape::kWgmmaK / Scales::kChunks;
  static constexpr int kSquares = kLayout.widened_k / kIdentitySide;
  static constexpr int kSquareFloats = kIdentitySide / 2;
  static_assert(kPasses % 2 == 0 && kIdentitySide == ptx::kWgmmaRowBytes);

  // A thread's weights of one pass: as float32, and in x's type.
  using Widened = float[kSquares][kSquareFloats];
  using Fragments = ptx::Fragment[kPassWgmmas];

  // Each lane of the first warp writes one row.
  __device__ static ptx::TileDescriptor make_identity(State& state, uint32_t warp) {
    constexpr uint8_t kOne = 0x38;
    if (warp == 0) {
      const uint32_t row = ptx::lane_index();
      auto* const vectors = reinterpret_cast<uint4*>(state.identity + row * kIdentitySide);
      vectors[0] = vectors[1] = {};
      state.identity[swizzled_offset<kIdentitySide>(row, row)] = kOne;
      cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    }
    ptx::sync_consumers<Shape::kConsumerThreads>();
    return ptx::TileDescriptor(state.identity, kIdentitySide).pinned();
  }

  // From the current stage, as a group of wgmmas of its own.
  __device__ void widen(Widened& widened, int pass) const {
#pragma unroll
    for (int i = 0; i < kSquares; ++i) {
      const ptx::TileDescriptor w = stages_.a().moved((pass * kSquares + i) * kIdentitySide);
      ptx::wgmma<kIdentitySide, DType::e4m3, DType::e4m3>(widened[i], w, identity_, false);
    }
    ptx::wgmma_commit();
  }

  // Exact, unless it scales them.
  __device__ static void pack(Fragments& fragments, Widened& widened, const StepScales& scales,
                              int pass) {
#pragma unroll
    for (int at = 0; at < kSquares * kSquareFloats; at += 2) {
      const int wgmma = at / 8;
      const int word = at % 8 / 2;
      float scale = 1.0F;
      if constexpr (kScalesOperand) {
        const float2 rows = scales.of_weights((pass * kPassWgmmas + wgmma) / kChunkWgmmas);
        scale = word % 2 == 0 ? rows.x : rows.y;
      }
      float* const pair = widened[at / kSquareFloats] + at % kSquareFloats;
      const float2 values{ptx::once_done(pair[0]), ptx::once_done(pair[1])};
      fragments[wgmma].words[word] =
          kScalesOperand ? ptx::pack<Shape::kXType>(values.x * scale, values.y * scale)
                         : ptx::pack<Shape::kXType>(values.x, values.y);
    }
  }

  ptx::TileDescriptor identity_;
  StageReader<Producer> stages_;
  typename Scales::StepReader scales_;
};

}  // namespace mirgemm::sm90
