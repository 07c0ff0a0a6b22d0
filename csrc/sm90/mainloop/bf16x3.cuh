// The mainloop for true float32, by the method of cuda/bf16x3.cuh.
//
// A consumer warp splits its own rows of operand A into terms, in registers, and reads the next
// step's rows while its wgmmas run. The terms of B come from a helper warpgroup, through a pipeline
// of their own.
//
// Power sets the pace: the six bfloat16 products take about as long as six of cuBLAS's. Fewer
// products would miss the error bound where a few terms dominate a sum, and float16 terms lack the
// range.
#pragma once

#include <utility>

#include "sm90/mainloop/base.cuh"
#include "sm90/mainloop/bf16x3/splitter.cuh"
#include "sm90/mainloop/scales/none.cuh"

namespace mirgemm::sm90 {

template <typename Producer>
class Bf16x3Mainloop : public MainloopBase<NoScales<typename Producer::Shape>> {
  using Shape = typename Producer::Shape;
  using Accumulators = typename Shape::Accumulators;
  using Stages = StageReader<Producer>;

 public:
  static constexpr int kHelperWarps = kWarpgroupWarps;
  static constexpr bool kIsBankSensitive = Shape::kSwapAB;

  struct State {
    TermPipeline<Shape> terms;
    typename NoScales<Shape>::State scales;
  };

  __device__ static void init(State& state, uint32_t /*loader_threads*/) {
    state.terms.barriers.init(kWarpgroupThreads, Shape::kConsumerThreads);
  }

  __device__ static void help(const Params& params, Shared<Producer> stages, State& state,
                              auto scheduler) {
    Splitter<Producer>(params, stages, state.terms, threadIdx.x % kWarpgroupThreads).run(scheduler);
  }

  __device__ Bf16x3Mainloop(const Params& params, Shared<Producer> stages, State& state,
                            uint32_t warp)
      : reader_(Stages::first_a(stages), Stages::transposed(params).a,
                warp * kWarpRows + ptx::lane_index() / 4, quad_start(ptx::lane_index() % 4, 0)),
        first_term_(state.terms.stages, kTermRowBytes),
        terms_(state.terms.barriers),
        stages_(params, stages, warp) {}

  // Compensated summation after every step would take a quarter more time. So the steps of a run
  // are added up plainly, and only the runs with compensation.
  __device__ void run(Accumulators& acc, const WorkTile& tile) {
    const uint32_t steps = tile.k_steps();
    add_steps(acc, min(steps, kRunSteps));
    if (steps <= kRunSteps) return;

    float storage[Shape::kAccumulators + 1];
    float* const totals = kHasFreeRegisters ? storage : ptx::in_local_memory(storage);
#pragma unroll
    for (int i = 0; i < Shape::kAccumulators; ++i) totals[i] = std::exchange(acc[i], 0);
#pragma unroll 1
    for (uint32_t done = kRunSteps; done < steps; done += kRunSteps) {
      add_steps(acc, min(steps - done, kRunSteps));
#pragma unroll
      for (int i = 0; i < Shape::kAccumulators; ++i) gpu::add_and_carry(totals[i], acc[i]);
    }
#pragma unroll
    for (int i = 0; i < Shape::kAccumulators; ++i) acc[i] = totals[i];
  }

 private:
  // A wide tile has to keep its totals in local memory, and so visits them less often.
  static constexpr bool kHasFreeRegisters = Shape::kAccCols <= 64;
  static constexpr uint32_t kRunSteps = kHasFreeRegisters ? 16 : 128;

  using Quads = float4[kSlices * 2];  // of each slice, in the thread's two rows
  using Fragments = ptx::Fragment[kBf16Terms][kSlices];

  __device__ void add_steps(Accumulators& acc, uint32_t count) {
    Quads quads;
    read(quads);
#pragma unroll 1
    for (uint32_t step = 0; step < count; ++step) {
      Fragments a;
      split(quads, a);
      __syncwarp();
      stages_.release(stages_.stage());
      terms_.consumer_wait();
      Accumulators partials;
      multiply(partials, a);
      stages_.move_to_next();
      read(quads);
      ptx::wgmma_wait(partials);
      terms_.consumer_release();
#pragma unroll
      for (int i = 0; i < Shape::kAccumulators; ++i) acc[i] += partials[i];
    }
  }

  __device__ void read(Quads& quads) const {
    reader_.read(quads, stages_.stage(),
                 [](uint32_t i) { return QuadPlace{i % 2 * kAtomRows, quad_start(0, i / 2)}; });
  }

  __device__ static void split(Quads& quads, Fragments& a) {
#pragma unroll
    for (int term = 0; term < kBf16Terms; ++term) {
#pragma unroll
      for (int i = 0; i < kSlices * 2; ++i) {
        uint32_t* pairs = a[term][i / 2].words + i % 2;
        pairs[0] = gpu::take_term(quads[i].x, quads[i].y, term);
        pairs[2] = gpu::take_term(quads[i].z, quads[i].w, term);
      }
    }
  }

  __device__ void multiply(Accumulators& partials, const Fragments& a) const {
    constexpr int kTermBytes = TermPipeline<Shape>::kTermBytes;
    const ptx::TileDescriptor b = first_term_.moved(terms_.stage() * kBf16Terms * kTermBytes);
    bool accumulates = false;
    ptx::wgmma_fence();
    gpu::for_each_product([&](int a_term, int b_term) {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        ptx::wgmma<Shape::kAccCols, DType::bf16>(
            partials, a[a_term][slice], b.moved(b_term * kTermBytes + slice * ptx::kWgmmaRowBytes),
            std::exchange(accumulates, true));
      }
    });
    ptx::wgmma_commit();
  }

  QuadReader<Producer> reader_;
  ptx::TileDescriptor first_term_;
  PipelineState<kTermStages> terms_;
  Stages stages_;
};

}  // namespace mirgemm::sm90
