// The consumers' K loop for true float32, by the method of cuda/bf16x3.cuh.
//
// A warp splits its own rows of a in registers, and takes the parts of b from the splitter. It
// reads the next step's rows while its own wgmmas run.
#pragma once

#include <cuda/std/utility>

#include "cuda/bf16x3.cuh"
#include "sm90/floats/operands.cuh"
#include "sm90/floats/quad_reader.cuh"
#include "sm90/stage_reader.cuh"

namespace mirgemm::sm90::floats {

template <typename C>
class SplitLoop {
 public:
  using Accumulators = float[C::kAccumulators];  // laid out as ptx::wgmma's

  __device__ SplitLoop(const Params& params, SharedMemory<C>& shared, uint32_t warp)
      : steps_(own_steps<C>(params).count),
        reader_(a_tile(shared), transposed_operands<C>(params).a,
                warp * kWarpRows + ptx::lane_index() / 4, quad_start(ptx::lane_index() % 4, 0)),
        first_part_(shared.parts, kTermRowBytes),
        parts_(shared.part_ring),
        stages_(params, shared, warp) {}

  // Adds the next tile's products to `sums`.
  //
  // To carry after every step would take a quarter more time. So the steps of a run are added up
  // plainly, and only the runs with a carry.
  __device__ void run(Accumulators& sums) {
    add_steps(sums, min(steps_, kRunSteps));
    if (steps_ <= kRunSteps) return;

    float storage[C::kAccumulators + 1];
    float* const totals = kHasFreeRegisters ? storage : ptx::in_local_memory(storage);
#pragma unroll
    for (int i = 0; i < C::kAccumulators; ++i) totals[i] = cuda::std::exchange(sums[i], 0);
#pragma unroll 1
    for (uint32_t done = kRunSteps; done < steps_; done += kRunSteps) {
      add_steps(sums, min(steps_ - done, kRunSteps));
#pragma unroll
      for (int i = 0; i < C::kAccumulators; ++i) gpu::add_and_carry(totals[i], sums[i]);
    }
#pragma unroll
    for (int i = 0; i < C::kAccumulators; ++i) sums[i] = totals[i];
  }

 private:
  // A wide tile has to keep its totals in memory, and so visits them less often.
  static constexpr bool kHasFreeRegisters = C::kAccCols <= 64;
  static constexpr uint32_t kRunSteps = kHasFreeRegisters ? 16 : 128;

  using Quads = float4[kSlices * 2];  // of each slice, in the thread's two rows
  using Fragments = ptx::Fragment[kBf16Terms][kSlices];

  __device__ void add_steps(Accumulators& sums, uint32_t count) {
    Quads quads;
    read(quads);
#pragma unroll 1
    for (uint32_t step = 0; step < count; ++step) {
      Fragments a;
      split(quads, a);
      __syncwarp();
      stages_.release(stages_.slot());
      parts_.consumer_wait();
      Accumulators partials;
      multiply(partials, a);
      stages_.move_to_next();
      read(quads);
      ptx::wgmma_wait(partials);
      parts_.consumer_release();
#pragma unroll
      for (int i = 0; i < C::kAccumulators; ++i) sums[i] += partials[i];
    }
  }

  __device__ void read(Quads& quads) const {
    reader_.read(quads, stages_.slot(),
                 [](uint32_t i) { return QuadPlace{i % 2 * kAtomRows, quad_start(0, i / 2)}; });
  }

  __device__ static void split(Quads& quads, Fragments& a) {
#pragma unroll
    for (int part = 0; part < kBf16Terms; ++part) {
#pragma unroll
      for (int i = 0; i < kSlices * 2; ++i) {
        uint32_t* pairs = a[part][i / 2].pairs + i % 2;
        pairs[0] = gpu::take_term(quads[i].x, quads[i].y, part);
        pairs[2] = gpu::take_term(quads[i].z, quads[i].w, part);
      }
    }
  }

  __device__ void multiply(Accumulators& partials, const Fragments& a) const {
    constexpr int kPartBytes = C::kAccCols * kTermRowBytes;
    const ptx::TileDescriptor b = first_part_.moved(parts_.slot() * kBf16Terms * kPartBytes);
    bool accumulates = false;
    ptx::wgmma_fence();
    gpu::for_each_product([&](int a_part, int b_part) {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        ptx::wgmma<C::kAccCols, DType::bf16>(
            partials, a[a_part][slice], b.moved(b_part * kPartBytes + slice * ptx::kWgmmaRowBytes),
            cuda::std::exchange(accumulates, true));
      }
    });
    ptx::wgmma_commit();
  }

  uint32_t steps_;
  QuadReader<C> reader_;
  ptx::TileDescriptor first_part_;
  PipelineState<kTermStages> parts_;
  StageReader<C> stages_;
};

}  // namespace mirgemm::sm90::floats
