// A tile's whole rows of x in shared memory, as FP8, and how the consumer warps make them.
//
// Eight or sixteen lanes share a row, and each takes runs of 16 values, one in every K step or
// every other. A lane has all of its loads in flight at once, and keeps them in registers until the
// scales are known. So x is read only once, and its latency is paid only once.
#pragma once

#include "cuda/packet.cuh"
#include "quantize/reduce.cuh"
#include "sm90/mainloop/layout.h"
#include "sm90/part.cuh"

namespace mirgemm::sm90 {

template <typename Shape, MainloopLayout kLayout, bool kHasGroups>
class ResidentRows {
 public:
  uint8_t codes[kLayout.resident_steps][Shape::kM * kSwizzleBytes];
  float scales[kLayout.resident_steps][Shape::kM];  // without groups, only the first step's

  // For all consumer warps. Rows beyond x may stay as they are, as they reach no stored output.
  __device__ __forceinline__ void fill(const Params& params, uint32_t first_row, uint32_t warp) {
    const uint32_t rows = min(params.m - first_row, Shape::kM);
#pragma unroll 1
    for (uint32_t top = warp * kWarpRows; top < rows; top += Shape::kConsumerWarps * kWarpRows) {
      const uint32_t row = top + ptx::lane_index() / kRowLanes;
      const Matrix& x = params.sources.x.values;
      const uint8_t* source = x.row_data(first_row + min(row, rows - 1));
      x.dtype == DType::bf16 ? fill_row<DType::bf16>(params, source, row)
                             : fill_row<DType::f16>(params, source, row);
    }
  }

 private:
  static constexpr int kRowLanes = kLayout.row_lanes;
  static constexpr int kWarpRows = ptx::kWarpSize / kRowLanes;
  static constexpr int kRunSize = kVectorBytes;
  static constexpr int kRunSteps = kRowLanes / kStepLanes;  // from one of a lane's runs to the next
  static constexpr int kRuns = kLayout.resident_steps / kRunSteps;
  static constexpr int kAmaxBatch = 4;
  static constexpr int kEncodeBatch = 2;

  __device__ static uint32_t step_lane() { return ptx::lane_index() % kStepLanes; }
  __device__ static uint32_t step_of(uint32_t run) {
    return run * kRunSteps + ptx::lane_index() % kRowLanes / kStepLanes;
  }

  // Calls visit(first run) for each batch of kBatch runs that any lane has part of. Within a batch
  // there is no branch, so the runs' latencies overlap.
  template <int kBatch>
  __device__ __forceinline__ static void for_each_batch(const Params& params, auto visit) {
    static_assert(kRuns % kBatch == 0);
#pragma unroll
    for (int first = 0; first < kRuns; first += kBatch) {
      if (first > 0 && first * kRunSteps >= params.k_steps()) break;
      visit(first);
    }
  }

  template <DType kFrom>
  __device__ __forceinline__ void fill_row(const Params& params, const uint8_t* source,
                                           uint32_t row) {
    using Run = gpu::Packet<kFrom, kRunSize>;
    __builtin_assume(__isGlobal(source));
    Run runs[kRuns]{};
    const Run* const first = reinterpret_cast<const Run*>(source) + ptx::lane_index() % kRowLanes;
    // The compiler does not move a shuffle. It would work out each run's conditions and addresses
    // ahead of the loop over tiles, and keep them all in registers.
    const int32_t left = params.k - ptx::pinned(ptx::lane_index() % kRowLanes * kRunSize);
    const auto exists = [&](int run) { return run * kRunSteps * Shape::kK < left; };
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (exists(run)) runs[run] = first[run * kRowLanes];
    }
    uint8_t* const place = codes[step_of(0)] + swizzled_offset(row, step_lane() * kRunSize);
    const auto encode = [&](int run, float inverse) {
      // A given scale of 0 has an infinite inverse, which would make NaN of the zeros beyond K.
      if (!kHasGroups && !exists(run)) inverse = 0;
      using Encoded = gpu::Packet<Shape::kXType, kRunSize>;
      *reinterpret_cast<Encoded*>(place + run * kRunSteps * sizeof codes[0]) =
          runs[run].template quantized<Shape::kXType>(inverse);
    };

    const XSource& x = params.sources.x;
    float inverses[kHasGroups ? kRuns / kAmaxBatch : 1]{};
    if constexpr (kHasGroups) {
      // Dividing is slow, so neighbouring lanes share out a batch's scales.
      for_each_batch<kAmaxBatch>(params, [&](int first) {
        float amaxes[kAmaxBatch];
#pragma unroll
        for (int i = 0; i < kAmaxBatch; ++i) amaxes[i] = runs[first + i].amax();
        const float scale = x.rule.scale(gpu::lanes_max(amaxes, kStepLanes));
        if (step_lane() < kAmaxBatch) scales[step_of(first + step_lane())][row] = scale;
        inverses[first / kAmaxBatch] = 1.0F / scale;
      });
    } else {
      float scale;
      if (x.mode == ActQuant::given) {
        scale = params.x_scales.epilogue.at(/*expert=*/0, /*row=*/0);
      } else {
        float amax = 0;
        for_each_batch<kAmaxBatch>(params, [&](int first) {
#pragma unroll
          for (int i = 0; i < kAmaxBatch; ++i) amax = fmaxf(amax, runs[first + i].amax());
        });
        scale = x.rule.scale(gpu::lanes_max({amax}, kRowLanes));
      }
      if (ptx::lane_index() % kRowLanes == 0) scales[0][row] = scale;
      inverses[0] = 1.0F / scale;
    }
    for_each_batch<kEncodeBatch>(params, [&](int first) {
#pragma unroll
      for (int run = first; run < first + kEncodeBatch; ++run) {
        encode(run, kHasGroups
                        ? __shfl_sync(ptx::kAllLanes, inverses[kHasGroups ? run / kAmaxBatch : 0],
                                      run % kAmaxBatch, kAmaxBatch)
                        : inverses[0]);
      }
    });
  }
};

}  // namespace mirgemm::sm90
