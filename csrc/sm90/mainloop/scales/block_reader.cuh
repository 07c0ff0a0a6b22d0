// How a consumer thread reads block scales. none.cuh describes the interface.
#pragma once

#include <type_traits>

#include "sm90/mainloop/scales/cursor.cuh"
#include "sm90/part.cuh"

namespace mirgemm::sm90 {

// Volatile, or the compiler would put it off until the promotion that needs it.
__device__ inline float product_now(float x_scale, float w_scale) {
  float product;
  asm volatile("mul.f32 %0, %1, %2;" : "=f"(product) : "f"(x_scale), "f"(w_scale));
  return product;
}

// A thread has two rows of x, and columns in every segment of w.
template <typename Scales>
class BlockScaleReader : public ScaleTileCursor<Scales> {
  using Shape = typename Scales::Shape;
  using Cursor = ScaleTileCursor<Scales>;

 public:
  __device__ BlockScaleReader(const Params& params, typename Scales::State& state, uint32_t warp)
      : Cursor(state, ptx::uniform(is_row_major(params) ? 1 : Shape::kM)),
        state_(state),
        w_place_(Cursor::place_of(state.w[0].segments)) {
    const uint32_t row = warp * kWarpRows + ptx::lane_index() / 4;
    const uint32_t row_stride = is_row_major(params) ? kScaleTileSteps : 1;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      x_places_[half] = Cursor::place_of(state.x + (row + half * kAtomRows) * row_stride);
  }

  // Which of the kOffsets the output tile starts at.
  __device__ uint32_t offset() const { return ptx::uniform(state_.offsets[this->stage()]); }

  __device__ void fetch_step(bool has_more) {
#pragma unroll
    for (int half = 0; half < 2; ++half) x_[half] = this->template x_at<float>(x_places_[half]);
    w_ = this->template w_at<typename Scales::StepOfW>(w_place_);
    if (has_more) this->next_step();
  }

  __device__ void end_step() {}
  __device__ void begin_pass(int /*chunk*/, int /*first_col*/) {}

  __device__ void begin_step() {
#pragma unroll
    for (int segment = 0; segment < Scales::kSegments; ++segment) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        products_[segment][half] = product_now(x_[half], w_.segments[segment]);
    }
  }

  template <int kOffset>
  __device__ void promote(float& acc, float partial, int at, int /*i*/) const {
    acc += partial * products_[(kOffset + at * 2) / Scales::kSegmentRows][at / 2 % 2];
  }

 private:
  __device__ static bool is_row_major(const Params& params) {
    return params.mainloop.x_order == ScaleOrder::row_major;
  }

  const typename Scales::State& state_;
  uint32_t x_places_[2];
  uint32_t w_place_;

  // The last that were fetched, and the current step's products.
  float x_[2];
  typename Scales::StepOfW w_;
  float products_[Scales::kSegments][2];
};

// With swap-AB, a warp's rows of w have one scale in a K step, and a thread has two neighbours in
// every eight rows of x. Shared memory takes a cycle to hand a warp each of those scales, and wgmma
// leaves it too few. So swap-AB loses from about 64 rows.
template <typename Scales>
class SwapABBlockScaleReader : public ScaleTileCursor<Scales> {
  using Shape = typename Scales::Shape;
  using Cursor = ScaleTileCursor<Scales>;

 public:
  __device__ SwapABBlockScaleReader(const Params&, typename Scales::State& state, uint32_t warp)
      : Cursor(state, Shape::kM),
        x_place_(Cursor::place_of(state.x + ptx::lane_index() % 4 * 2)),
        w_place_(Cursor::place_of(state.w[0].segments + warp * kWarpRows / Scales::kSegmentRows)) {}

  __device__ void fetch_step(bool has_more) {
    w_ = this->template w_at<float>(w_place_);
#pragma unroll
    for (int i = 0; i < kPairs; ++i)
      x_[i] = this->template x_at<float2>(x_place_ + i * kAtomRows * sizeof(float));
    if (has_more) this->next_step();
  }

  __device__ void end_step() {}
  __device__ void begin_pass(int /*chunk*/, int /*first_col*/) {}

  __device__ void begin_step() {
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i)
      products_[i] = product_now(i % 2 == 0 ? x_[i / 2].x : x_[i / 2].y, w_);
  }

  template <int kOffset>
  __device__ void promote(float& acc, float partial, int at, int /*i*/) const {
    acc += partial * products_[at / 4 * 2 + at % 2];
  }

 private:
  static constexpr int kPairs = Shape::kAccumulators / 4;

  uint32_t x_place_;
  uint32_t w_place_;

  float w_;
  float2 x_[kPairs];
  float products_[2 * kPairs];
};

// The same for a mainloop that reads them step by step. With an FP8 x, these are the
// products of w's scale and those of the thread's rows of x.
template <typename Shape>
struct BlockStepScales {
  static constexpr int kCount = is_fp8(Shape::kXType) ? Shape::kAccumulators / 2 : 1;

  __device__ void promote(float& acc, float partial, int /*chunk*/, int i) const {
    acc += partial * values[(i / 4 * 2 + i % 2) % kCount];
  }

  __device__ float2 of_weights(int /*chunk*/) const { return {values[0], values[0]}; }

  float values[kCount]{};
};

template <typename Scales>
class BlockStepReader {
  using Shape = typename Scales::Shape;
  using StepScales = BlockStepScales<Shape>;

 public:
  static constexpr bool kReadsBeyond = true;

  __device__ BlockStepReader(typename Scales::State& state, uint32_t warp)
      : state_(state),
        pipeline_(state.barriers),
        segment_(warp / (Scales::kSegmentRows / kWarpRows)) {}

  // `computed` is this step's scales of x, which an FP8 x has from the kernel itself.
  __device__ StepScales read(uint32_t step, uint32_t steps, auto computed) {
    if (step % kScaleTileSteps == 0 && step < steps) [[unlikely]]
      take_scale_tile();
    const float w = __shfl_sync(ptx::kAllLanes, held_, step, kScaleTileSteps);
    StepScales scales{{w}};
    if constexpr (is_fp8(Shape::kXType)) {
      const auto* pairs = reinterpret_cast<const float2*>(computed);
#pragma unroll
      for (int i = 0; i < StepScales::kCount; i += 2) {
        const float2 x = pairs[i * 2 + ptx::lane_index() % 4];
        scales.values[i] = x.x * w;
        scales.values[i + 1] = x.y * w;
      }
    }
    return scales;
  }

 private:
  // Neighbouring lanes hold the scales of neighbouring steps. A branch that is taken in each step
  // would cost a mixed-input mainloop up to a twelfth of its speed.
  __device__ void take_scale_tile() {
    pipeline_.consumer_wait();
    const uint32_t step = ptx::lane_index() % kScaleTileSteps;
    held_ = state_.w[pipeline_.stage() * kScaleTileSteps + step].segments[segment_];
    pipeline_.consumer_release();
  }

  typename Scales::State& state_;
  PipelineState<kScaleStages> pipeline_;
  uint32_t segment_;
  float held_ = 0;
};

}  // namespace mirgemm::sm90
