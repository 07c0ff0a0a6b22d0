// The producer for the first product of an expert block, whose rows of x lie where their tokens do.
// Hopper's TMA cannot gather, so the producer warp copies them with cp.async, while one of its
// threads has TMA load w. A stage is full once w's bytes and each lane's copies have arrived.
//
// Eight lanes cover a row's K step, so an instruction reads four whole cache lines. A lane thus has
// 32 rows, and no registers for them. Their places wait in shared memory, four to a vector.
//
// Gathering spares dispatch a copy of each row, but makes a K step a quarter to a half longer. So
// it wins only if memory or dispatch sets the pace.
#pragma once

#include "ptx/load.cuh"
#include "sm90/producer/tma.cuh"

namespace mirgemm::sm90 {

template <typename Scheduler, ProducerLayout kLayout>
class GatheringProducer : public TmaProducer<Scheduler, kLayout, TmaLoads::only_w> {
  using Base = TmaProducer<Scheduler, kLayout, TmaLoads::only_w>;

  static constexpr int kRowLanes = kSwizzleBytes / kVectorBytes;
  static constexpr int kRowsAtOnce = ptx::kWarpSize / kRowLanes;
  static constexpr int kBatchCopies = 4;
  static constexpr int kBatchRows = kBatchCopies * kRowsAtOnce;

 public:
  using Base::kStages;
  using typename Base::Shape;

  static constexpr int kLoadingThreads = ptx::kWarpSize;
  static constexpr bool kReadersFence = true;  // a fence here would wait for all copies in flight

  struct State {
    alignas(kVectorBytes) uint32_t sources[Shape::kM / kBatchRows][kRowsAtOnce][kBatchCopies];
    PipelineBarriers<kStages> barriers;
  };

  __device__ static void init(const Params& /*params*/, State& state, uint32_t reading_warps) {
    state.barriers.init(1 + ptx::kWarpSize, reading_warps);
  }

  __device__ static void load(const Params& params, Shared<GatheringProducer> shared,
                              typename Scheduler::State& work, auto await_barriers) {
    namespace cp = cuda::ptx;
    Base::prefetch_grouped_maps(params);
    await_barriers();
    PipelineState pipeline(shared.state.barriers);
    ptx::wait_for_earlier_kernels();
    for (Scheduler scheduler(params, work); !scheduler.done(); scheduler.next()) {
      const WorkTile tile = scheduler.tile();
      const auto w = Base::Loaders::w_loader(params, tile);
      note_sources(params, shared.state, tile);
      const uint32_t batches = ceil_div(min(tile.row_end - tile.row, Shape::kM), kBatchRows);
#pragma unroll 1
      for (uint32_t step = 0; step < tile.k_end; ++step, pipeline.advance()) {
        typename Base::Stage& stage = shared.buffers[pipeline.stage()];
        pipeline.producer_acquire();
        if (ptx::elect_one()) {
          if (step == scheduler.asking_step(tile)) scheduler.ask_for_next();
          cp::mbarrier_arrive_expect_tx(cp::sem_release, cp::scope_cta, cp::space_shared,
                                        pipeline.full(), w.bytes());
          w.template load<ptx::LoadMode{}>(stage.w, step * Shape::kK, pipeline.full());
        }
        copy_rows(params, shared.state, stage.x[0], batches, step * Shape::kK);
        ptx::cp_async_arrive(pipeline.full());
      }
    }
    ptx::let_next_kernel_start();

    // The last stage, which holds nothing.
    pipeline.producer_acquire();
    if (ptx::elect_one()) cp::mbarrier_arrive(pipeline.full());
    pipeline.producer_commit();
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
  }

 private:
  // Rows beyond the expert's repeat its last.
  __device__ static void note_sources(const Params& params, State& state, const OutputTile& tile) {
    __syncwarp();
#pragma unroll
    for (uint32_t top = 0; top < Shape::kM; top += ptx::kWarpSize) {
      const uint32_t row = top + ptx::lane_index();
      state.sources[row / kBatchRows][row % kRowsAtOnce][row % kBatchRows / kRowsAtOnce] =
          __ldcg(params.scheduler.routing.sources + min(tile.row + row, tile.row_end - 1));
    }
    __syncwarp();
  }

  // K is whole steps.
  __device__ static void copy_rows(const Params& params, const State& state, uint8_t* tile,
                                   uint32_t batches, uint32_t first_k) {
    const uint32_t first_row = ptx::lane_index() / kRowLanes;
    const uint32_t byte = ptx::lane_index() % kRowLanes * kVectorBytes;
    const uint8_t* x = params.sources.gathered_x + first_k + byte;
    asm("" : "+l"(x));  // or the base would be added last, once for each copy
#pragma unroll 2
    for (uint32_t batch = 0; batch < batches; ++batch) {
      const auto rows = *reinterpret_cast<const uint4*>(state.sources[batch][first_row]);
      const uint32_t sources[]{rows.x, rows.y, rows.z, rows.w};
#pragma unroll
      for (int i = 0; i < kBatchCopies; ++i) {
        uint8_t* const place = tile + (batch * kBatchRows + i / 2 * kAtomRows) * kSwizzleBytes +
                               swizzled_offset(i % 2 * kRowsAtOnce + first_row, byte);
        ptx::cp_async_bytes(place, x + uint64_t{sources[i]} * params.sources.gathered_pitch,
                            kVectorBytes);
      }
    }
  }
};

}  // namespace mirgemm::sm90
