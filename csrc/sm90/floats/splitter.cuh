// The splitter warps. wgmma reads its operand b only from shared memory, so they take each float32
// tile of it from the stage ring, in either layout, and leave its three bfloat16 parts in the part
// ring.
#pragma once

#include "cuda/bf16x3.cuh"
#include "sm90/floats/operands.cuh"
#include "sm90/floats/quad_reader.cuh"
#include "sm90/stage_reader.cuh"
#include "sm90/tile_walk.cuh"

namespace mirgemm::sm90::floats {

inline constexpr int kSplitterThreads = kSplitterWarps * ptx::kWarpSize;

// A thread takes one slice of every so many rows. Those that a narrow tile has no rows for only
// keep the rings' counts.
template <typename C>
class Splitter {
 public:
  __device__ Splitter(const Params& params, SharedMemory<C>& shared, uint32_t thread)
      : params_(params),
        shared_(shared),
        row_(thread % kRowsAtOnce),
        slice_(thread / kRowsAtOnce),
        reader_(b_tile(shared), transposed_operands<C>(params).b, row_, quad_start(0, slice_)),
        parts_(shared.part_ring) {}

  __device__ void run() {
    const uint32_t steps = own_steps<C>(params_).count;
    StageReader<C> stages(params_, shared_, 0);
    for (TileScheduler<C> walk(params_, shared_); !walk.done(); walk.next()) {
#pragma unroll 1
      for (uint32_t step = 0; step < steps; ++step) {
        float4 quads[kPasses * kSliceQuads];
        if (has_rows()) {
          reader_.read(quads, stages.slot(), [](uint32_t i) {
            return QuadPlace{i / kSliceQuads * kRowsAtOnce, quad_start(i % kSliceQuads, 0)};
          });
        }
        parts_.producer_acquire();
        if (has_rows()) {
#pragma unroll
          for (int pass = 0; pass < kPasses; ++pass) write(quads + pass * kSliceQuads, pass);
        }
        cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
        parts_.producer_commit();
        __syncwarp();
        stages.release(stages.slot());
        stages.move_to_next();
      }
    }
  }

 private:
  static constexpr int kSliceQuads = C::kTileK / kSlices / kQuadSize;
  static constexpr int kRowsAtOnce = std::min(C::kAccCols, kSplitterThreads / kSlices);
  static constexpr int kPasses = C::kAccCols / kRowsAtOnce;
  static_assert(kPasses * kRowsAtOnce == C::kAccCols);

  __device__ bool has_rows() const {
    return kRowsAtOnce * kSlices == kSplitterThreads || slice_ < kSlices;
  }

  // To match a ptx::Fragment, a slice holds the first pair of each quad, and then the second.
  __device__ void write(float4* quads, int pass) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t offset =
          swizzled_offset<kTermRowBytes>(row_, (slice_ * 2 + half) * kVectorBytes) +
          pass * kRowsAtOnce * kTermRowBytes;
#pragma unroll
      for (int part = 0; part < kBf16Terms; ++part) {
        const auto take = [&](float4& quad) {
          return half == 0 ? gpu::take_term(quad.x, quad.y, part)
                           : gpu::take_term(quad.z, quad.w, part);
        };
        *reinterpret_cast<uint4*>(shared_.parts[parts_.slot()][part] + offset) = {
            take(quads[0]), take(quads[1]), take(quads[2]), take(quads[3])};
      }
    }
  }

  const Params& params_;
  SharedMemory<C>& shared_;
  uint32_t row_;
  uint32_t slice_;
  QuadReader<C> reader_;
  PipelineState<kTermStages> parts_;
};

}  // namespace mirgemm::sm90::floats
