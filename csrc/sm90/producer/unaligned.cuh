// The producer for a w whose rows are dense, but may start at any byte. TMA loads x, and four
// helper warps load w with cp.async. Rows of whole, aligned words are copied here, a word at a
// time. Any others go through unaligned/shifter.cuh.
//
// A stage is full once TMA's bytes and every helper thread have arrived. Zeros stand for what lies
// beyond K. Rows beyond w are left out, as they reach only outputs that are never stored.
#pragma once

#include "sm90/producer/tma.cuh"
#include "sm90/producer/unaligned/shifter.cuh"

namespace mirgemm::sm90 {

template <typename Scheduler, ProducerLayout kLayout>
class UnalignedProducer : public TmaProducer<Scheduler, kLayout, TmaLoads::only_x> {
  using Base = TmaProducer<Scheduler, kLayout, TmaLoads::only_x>;

 public:
  using Base::kStages;
  using typename Base::Shape;

  // For wgmma to read what the helpers wrote takes a proxy fence. The readers make it, as a
  // helper's own would wait for all of its copies.
  static constexpr bool kReadersFence = kLayout.wgmma_reads_w;
  static constexpr bool kEveryLaneReleases = !kReadersFence;
  static_assert(!kLayout.can_multicast);

  // 128-byte alignment avoids a bank conflict: a row's extra vector then shares banks only with the
  // row's vector 0, and the two are never read together.
  struct alignas(kSwizzleBytes) State {
    uint4 extra_vectors[kStages][Shape::kN];  // see Shifter
    PipelineBarriers<kStages> barriers;
  };

  __device__ static void init(const Params& /*params*/, State& state, uint32_t reading_warps) {
    state.barriers.init(1 + kWarpgroupThreads,
                        reading_warps * (kEveryLaneReleases ? ptx::kWarpSize : 1));
  }

  __device__ static void help(const Params& params, Shared<UnalignedProducer> shared,
                              typename Scheduler::State& work, uint32_t /*warp*/) {
    const uint32_t thread = threadIdx.x % kWarpgroupThreads;
    const Scheduler scheduler(params, work);
    prefetch_w(params, scheduler.tile(), thread);
    ptx::wait_for_earlier_kernels();
    PipelineState pipeline(shared.state.barriers);
    if (params.sources.w.has_rows_on(sizeof(uint32_t)) && params.k % sizeof(uint32_t) == 0) {
      copy_words(params, shared.buffers, scheduler, pipeline, thread);
    } else {
      Shifter<UnalignedProducer>(params, shared, thread).run(scheduler, pipeline);
    }
    // The last stage, which holds nothing.
    pipeline.producer_acquire();
    pipeline.producer_commit();
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
  }

 private:
  // Into L2, as TmaProducer does for an aligned w. The first row of tiles takes all turns.
  __device__ static void prefetch_w(const Params& params, const WorkTile& tile, uint32_t thread) {
    if (tile.row > 0) return;
    const uint32_t k = tile.k_begin * Shape::kK;
    const uint32_t steps = min(tile.k_steps(), params.producer.prefetch.steps);
    const uint32_t end = min(k + steps * Shape::kK, params.k);
    if (thread >= Shape::kN || tile.col + thread >= params.n() || k + kVectorBytes > end) return;
    const uint8_t* first = params.sources.w.row_data(tile.col + thread) + k;
    ptx::prefetch_bytes(first - misalignment(first), (end - k) / kVectorBytes * kVectorBytes);
  }

  __device__ static void copy_words(const Params& params, typename Base::Buffers& stages,
                                    Scheduler scheduler, PipelineState<kStages>& pipeline,
                                    uint32_t thread) {
    using Lanes = RowLanes<Base, uint32_t>;
    const Lanes lanes(thread);
    const Matrix& w = params.sources.w;
    const int64_t pass_bytes = Lanes::kRowsAtOnce * w.row_stride;
    for (; !scheduler.done(); scheduler.next()) {
      const WorkTile tile = scheduler.tile();
      const uint32_t top = tile.col + lanes.first_row;
      const uint32_t passes = Lanes::passes(top, params.n());
      const uint8_t* row = w.row_data(top);
#pragma unroll 1
      for (uint32_t step = tile.k_begin; step < tile.k_end; ++step) {
        const uint32_t k = step * Shape::kK + lanes.byte;
        const auto copy = [&](uint32_t count, bool exists) {
          const uint8_t* source = row + (exists ? k : 0);
#pragma unroll
          for (int pass = 0; pass < Lanes::kPasses; ++pass, source += pass_bytes) {
            uint32_t* place = lanes.place(stages[pipeline.stage()], pass);
            if (pass < count) ptx::cp_async_word(place, source, exists);
          }
        };
        pipeline.producer_acquire();
        // A bounds check costs as much as a copy, so inner tiles get a version that has none.
        if ((step + 1) * Shape::kK > params.k) {
          copy(passes, k < params.k);
        } else if (passes < Lanes::kPasses) {
          copy(passes, true);
        } else {
          copy(Lanes::kPasses, true);
        }
        ptx::cp_async_arrive(pipeline.full());
        pipeline.advance();
      }
    }
  }
};

}  // namespace mirgemm::sm90
