// The mainloop for two FP8 operands, with x as wgmma's operand A. It also serves swap-AB
// tiles that have block scales in memory, or many rows of x and no such scales.
//
// FP8 tensor cores keep only about 14 bits as they accumulate. So each pass of wgmmas starts from
// zero, and is then promoted: multiplied by its block scales, and added to float32 accumulators. A
// K step has a pass for each round of the tile's columns, and each chunk of K with scales of its
// own.
//
// While one warpgroup promotes, the other has the tensor cores, and promotion alone takes nearly
// all of that time. Everything else (barriers, scales, addresses) therefore happens while the
// warpgroup's own wgmmas run. A narrow tile's pass is too short to hide all of that, but leaves
// registers for a second set of partial accumulators. So it takes its steps in bursts.
//
// On an H100, a K step of a 128 x 256 tile takes about 1045 cycles with block scales and 1030 with
// row scales, where the tensor cores need 1024. Beside a running wgmma, a warp takes about two
// cycles for an addition and three for a multiply-add. So block scales leave a narrow tile's warps
// few issue slots, and every other instruction in the loop counts.
//
// The two warpgroups alternate only as long as each step starts with its own wgmmas. If a step ends
// by starting the next one's, they fall into step, and both promote at once. A tile of 64 rows has
// no second warpgroup, and so takes bursts too.
#pragma once

#include "sm90/mainloop/base.cuh"
#include "sm90/mainloop/burst_order.cuh"

namespace mirgemm::sm90 {

template <typename Producer, typename Scales, MainloopLayout kLayout>
class PromotingMainloop : public MainloopBase<Scales> {
  using Shape = typename Producer::Shape;
  using Accumulators = typename Shape::Accumulators;

 public:
  // The scale is a promotion's third register operand.
  static constexpr bool kIsBankSensitive = Scales::kExist;
  static constexpr bool kCanSkip = !Shape::kSwapAB && Shape::kConsumerWarps > kWarpgroupWarps;
  static constexpr bool kOverlapsEpilogue = kLayout.overlaps_epilogue;

  __device__ PromotingMainloop(const Params& params, Shared<Producer> stages,
                               typename MainloopBase<Scales>::State& state, uint32_t warp)
      : scales_(params, state.scales, warp), stages_(params, stages, warp), order_(warp) {}

  // The current stage is always full, also after the last tile.
  __device__ void start() { multiply(started_[0], {stages_.a(), stages_.b()}, 0); }
  __device__ void cancel() { ptx::wgmma_wait(started_[0]); }

  // The compiler must know which accumulators share a scale, so there is a copy of the loop for
  // each offset at which a tile can start in a segment.
  __device__ __forceinline__ void run(Accumulators& acc, const WorkTile& tile) {
    // Split-K leaves a block nothing if K has fewer steps than parts. No scale tile comes then.
    if (Shape::kSwapAB && Scales::kExist && tile.k_steps() == 0) return;
    for_each_span(tile.k_steps(), [&](uint32_t steps) {
      uint32_t offset = 0;
      if constexpr (Scales::kOffsets > 1) offset = scales_.offset();
      run_at_offset<0, Scales::kOffsets>(acc, steps, offset);
    });
  }

  // Passes over a tile that has no rows for this warpgroup, and leaves the tensor cores to the
  // other.
  __device__ void skip(const WorkTile& tile) {
    for_each_span(tile.k_steps(), [&](uint32_t steps) {
#pragma unroll 1
      for (uint32_t done = 0, left = steps; left > 0; --left, ++done) {
        if (done % kBurstSteps == 0 && left >= kBurstSteps) order_.take(), order_.pass();
        scales_.reach(left);
        stages_.pass_over();
      }
    });
  }

 private:
  static constexpr int kRounds = kLayout.rounds;
  static constexpr int kRoundCols = Shape::kAccCols / kRounds;
  static constexpr int kBurstSteps = kLayout.burst_steps;
  static constexpr int kChunkK = Shape::kK / Scales::kChunks;
  static constexpr int kPasses = Scales::kChunks * kRounds;

  // A chunk is too short for the other warpgroup to hide its latency, so the next one runs while it
  // is promoted. A scale for each of 128 columns leaves no registers for that.
  static constexpr bool kOverlaps = Scales::kChunks > 1 && Scales::kSegments < 128;
  static constexpr int kBuffers = kOverlaps ? 2 : 1;

  // Two rounds with scales have the least time between wgmmas, and the most in their shadow. What
  // helps them costs a narrow tile up to a tenth.
  static constexpr bool kIsTight = Scales::kExist && kRounds > 1;

  // A step is prepared while the one before it runs. The narrowest tiles' wgmmas are too short for
  // that: reading scales in between them costs 128 x 64 an eighth of its speed.
  static constexpr bool kLooksAhead = Shape::kSwapAB || Shape::kAccCols > 64;

  using ScaleReader = typename Scales::template Reader<kRoundCols>;
  using Partials = float[kRoundCols / 2];

  // A span is a run of this many K steps in one loop, or with 0 all of a work tile's. Going on to
  // the next scale tile within the loop pays only where that happens while wgmmas run.
  static constexpr uint32_t kSpanSteps =
      ScaleReader::kCanReach && (kLooksAhead || kBurstSteps > 1) ? 0 : Scales::kTileSteps;

  // All that a step needs before its first wgmma.
  struct Step {
    ptx::TileDescriptor a;
    ptx::TileDescriptor b;
    uint32_t left;  // in the span, with this one
  };

  __device__ static int first_col(int pass) { return pass % kRounds * kRoundCols; }

  // Calls run(its steps) for each span of the scales, while that is open.
  __device__ __forceinline__ void for_each_span(uint32_t steps, auto run) {
#pragma unroll 1
    do {
      const uint32_t own = kSpanSteps > 0 ? min(steps, kSpanSteps) : steps;
      scales_.open(own);
      run(own);
      scales_.close();
      steps -= own;
    } while (kSpanSteps > 0 && steps > 0);
  }

  // A binary search among kCount offsets from kFirst on.
  template <int kFirst, int kCount>
  __device__ __forceinline__ void run_at_offset(Accumulators& acc, uint32_t steps,
                                                uint32_t offset) {
    if constexpr (kCount == 1) {
      run_steps<kFirst * Scales::kSegmentRows / Scales::kOffsets>(acc, steps);
    } else if (offset < kFirst + kCount / 2) {
      run_at_offset<kFirst, kCount / 2>(acc, steps, offset);
    } else {
      run_at_offset<kFirst + kCount / 2, kCount / 2>(acc, steps, offset);
    }
  }

  // The tile starts at row kOffset of its first segment.
  template <int kOffset>
  __device__ void run_steps(Accumulators& acc, uint32_t left) {
    if constexpr (kBurstSteps > 1) {
#pragma unroll 1
      for (; left >= kBurstSteps; left -= kBurstSteps) burst<kOffset>(acc, left);
      if (left == 0) return;
      scales_.reach(left);
    }
    Step next{.a = stages_.a(), .b = stages_.b(), .left = left};
    if constexpr (kLooksAhead) fetch_scales(next);
    if constexpr (kOverlapsEpilogue) {
      static_assert(kLooksAhead && kSpanSteps == 0 && kBurstSteps == 1);
      finish_step<kOffset>(acc, next, next, started_);
      if (next.left == 0) return;
    }
#pragma unroll 1
    do {
      step<kOffset>(acc, next);
      // In a kernel with many loops, ptxas keeps their counters in ordinary registers, which makes
      // an iteration cost more. Two steps in each halve that cost.
      if constexpr (Scales::kOffsets > 1 && kBurstSteps == 1) {
        if (next.left == 0) break;
        step<kOffset>(acc, next);
      }
    } while (next.left != 0);
  }

  // Each step is promoted while the next one runs, with the same bits as one after the other. ptxas
  // serializes wgmmas that are in flight across a loop's back edge, so the last is waited for.
  template <int kOffset>
  __device__ void burst(Accumulators& acc, uint32_t left) {
    static_assert(kPasses == 1 && kScaleTileSteps % kBurstSteps == 0);
    uint32_t stages[2]{stages_.stage()};
    Partials partials[2];
    order_.take();
    multiply(partials[0], {stages_.a(), stages_.b()}, 0);
    scales_.reach(left);
#pragma unroll
    for (int i = 0; i < kBurstSteps; ++i) {
      const int to_come = kBurstSteps - 1 - i;
      scales_.fetch_step(/*has_more=*/true);
      scales_.begin_pass(0, 0);
      stages_.move_to_next();
      if (to_come > 0) {
        stages[(i + 1) % 2] = stages_.stage();
        multiply(partials[(i + 1) % 2], {stages_.a(), stages_.b()}, 0);
      }
      if (to_come == 1) order_.pass();
      scales_.begin_step();
      to_come > 0 ? ptx::wgmma_wait<1>() : ptx::wgmma_wait<0>();
      stages_.release(stages[i % 2]);
#pragma unroll
      for (int at = 0; at < Shape::kAccumulators; ++at) {
        scales_.template promote<kOffset>(acc[at], ptx::once_done(partials[i % 2][at]), at, at);
      }
      scales_.end_step();
    }
  }

  template <int kOffset>
  __device__ void step(Accumulators& acc, Step& next) {
    const Step own = kLooksAhead ? next : Step{stages_.a(), stages_.b(), next.left--};
    if constexpr (!kLooksAhead) scales_.fetch_step(/*has_more=*/true);
    Partials partials[kBuffers];
    multiply(partials[0], own, 0);
    finish_step<kOffset>(acc, own, next, partials);
  }

  // All that follows the wgmmas of its first pass.
  template <int kOffset>
  __device__ void finish_step(Accumulators& acc, const Step own, Step& next,
                              Partials (&partials)[kBuffers]) {
    const uint32_t stage = stages_.stage();
    uint32_t ticket = 0;
    // Or ptxas would put the scales' products in between these wgmmas, and hold them up.
    if constexpr (kIsTight) ptx::end_basic_block(own.left);
    scales_.begin_step();
    if constexpr (kLooksAhead) scales_.reach(own.left - 1);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const bool is_last = pass == kPasses - 1;
      scales_.begin_pass(pass / kRounds, first_col(pass));
      if (is_last && kIsTight) ticket = stages_.release_ticket();
      if (is_last) kLooksAhead ? prepare(next) : stages_.move_to_next();
      ptx::wgmma_wait(partials[pass % kBuffers]);
      if (kOverlaps && !is_last) multiply(partials[(pass + 1) % kBuffers], own, pass + 1);
      if (is_last) kIsTight ? stages_.release_by(ticket) : stages_.release(stage);
#pragma unroll
      for (int i = 0; i < kRoundCols / 2; ++i) {
        const int at = first_col(pass) / 2 + i;
        scales_.template promote<kOffset>(acc[at], partials[pass % kBuffers][i], at, i);
      }
      if (!kOverlaps && !is_last) multiply(partials[0], own, pass + 1);
    }
    scales_.end_step();
  }

  // This ends with the wait for the next stage, and ptxas moves nothing across that. It would put
  // whatever came later among the promotions or after them, where each instruction idles the tensor
  // cores.
  __device__ void prepare(Step& next) {
    next = {.a = stages_.next_a().settled(),
            .b = stages_.next_b().settled(),
            .left = ptx::settled(next.left - 1)};
    if (kIsTight || next.left != 0) fetch_scales(next);
    stages_.template move_to_next</*kSettles=*/true>();
  }

  // A tight loop fetches the last step's twice, to spare a predicate.
  __device__ void fetch_scales(const Step& step) {
    scales_.fetch_step(/*has_more=*/!kIsTight || step.left > 1);
  }

  __device__ static void multiply(Partials& partials, const Step& step, int pass) {
    const int first_k = pass / kRounds * kChunkK;
    const ptx::TileDescriptor a = step.a.moved(first_k);
    const ptx::TileDescriptor b = step.b.moved(first_col(pass) * Shape::kK + first_k);
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < kChunkK; k += ptx::kWgmmaRowBytes) {
      ptx::wgmma<kRoundCols, Shape::kAType, Shape::kBType>(partials, a.moved(k), b.moved(k), k > 0);
    }
    ptx::wgmma_commit();
  }

  Partials started_[kBuffers];
  ScaleReader scales_;
  StageReader<Producer> stages_;
  BurstOrder<kLayout.orders_bursts> order_;
};

}  // namespace mirgemm::sm90
