// The helper warps of the bf16x3 mainloop. wgmma reads operand B only from shared memory, so they
// take each float32 tile of it from the producer's stages, in either layout, and leave its three
// bfloat16 terms there.
#pragma once

#include "cuda/bf16x3.cuh"
#include "sm90/mainloop/bf16x3/quad_reader.cuh"
#include "sm90/mainloop/layout.h"
#include "sm90/producer/stage_reader.cuh"

namespace mirgemm::sm90 {

// It must start on a swizzle atom.
template <typename Shape>
struct TermPipeline {
  static constexpr int kTermBytes = Shape::kAccCols * kTermRowBytes;

  uint8_t stages[kTermStages][kBf16Terms][kTermBytes];
  PipelineBarriers<kTermStages> barriers;
};

// A thread takes one slice of every kRowsAtOnce-th row. Threads that a narrow tile has no rows for
// still arrive at the barriers.
template <typename Producer>
class Splitter {
  using Shape = typename Producer::Shape;
  using Stages = StageReader<Producer>;

 public:
  __device__ Splitter(const Params& params, Shared<Producer> stages, TermPipeline<Shape>& terms,
                      uint32_t thread)
      : terms_(terms),
        row_(thread % kRowsAtOnce),
        slice_(thread / kRowsAtOnce),
        reader_(Stages::first_b(stages), Stages::transposed(params).b, row_, quad_start(0, slice_)),
        pipeline_(terms.barriers),
        stages_(params, stages, 0) {}

  __device__ void run(auto& scheduler) {
    for (; !scheduler.done(); scheduler.next()) {
      const uint32_t steps = scheduler.tile().k_steps();
#pragma unroll 1
      for (uint32_t step = 0; step < steps; ++step) {
        float4 quads[kPasses * kSliceQuads];
        if (has_rows()) {
          reader_.read(quads, stages_.stage(), [](uint32_t i) {
            return QuadPlace{i / kSliceQuads * kRowsAtOnce, quad_start(i % kSliceQuads, 0)};
          });
        }
        pipeline_.producer_acquire();
        if (has_rows()) {
#pragma unroll
          for (int pass = 0; pass < kPasses; ++pass) write(quads + pass * kSliceQuads, pass);
        }
        cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
        pipeline_.producer_commit();
        __syncwarp();
        stages_.release(stages_.stage());
        stages_.move_to_next();
      }
    }
  }

 private:
  static constexpr int kSliceQuads = Shape::kK / kSlices / kQuadSize;
  static constexpr int kRowsAtOnce = std::min(Shape::kAccCols, kWarpgroupThreads / kSlices);
  static constexpr int kPasses = Shape::kAccCols / kRowsAtOnce;
  static_assert(kPasses * kRowsAtOnce == Shape::kAccCols);

  __device__ bool has_rows() const {
    return kRowsAtOnce * kSlices == kWarpgroupThreads || slice_ < kSlices;
  }

  // To match a ptx::Fragment, a slice holds the first pair of each quad, and then the second.
  __device__ void write(float4* quads, int pass) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t offset =
          swizzled_offset<kTermRowBytes>(row_, (slice_ * 2 + half) * kVectorBytes) +
          pass * kRowsAtOnce * kTermRowBytes;
#pragma unroll
      for (int term = 0; term < kBf16Terms; ++term) {
        const auto take = [&](float4& quad) {
          return half == 0 ? gpu::take_term(quad.x, quad.y, term)
                           : gpu::take_term(quad.z, quad.w, term);
        };
        *reinterpret_cast<uint4*>(terms_.stages[pipeline_.stage()][term] + offset) = {
            take(quads[0]), take(quads[1]), take(quads[2]), take(quads[3])};
      }
    }
  }

  TermPipeline<Shape>& terms_;
  uint32_t row_;
  uint32_t slice_;
  QuadReader<Producer> reader_;
  PipelineState<kTermStages> pipeline_;
  Stages stages_;
};

}  // namespace mirgemm::sm90
