// The mainloop for a 16-bit x that act_quant turns into FP8, with x as wgmma's operand A. Each
// thread quantizes its share of a K step in registers, while the wgmmas of the step before run.
//
// Every tile quantizes its rows anew. That pays where N or K is small: a pass of its own would cost
// a launch, and move half as many bytes again. The bits are the same either way.
#pragma once

#include "sm90/mainloop/base.cuh"
#include "sm90/mainloop/row_quantizer.cuh"

namespace mirgemm::sm90 {

template <typename Producer, typename Scales>
class QuantizingMainloop : public MainloopBase<Scales> {
  using Shape = typename Producer::Shape;
  using Accumulators = typename Shape::Accumulators;
  using Quantizer = RowQuantizer<Producer>;
  static_assert(Scales::kSegments == 1);

 public:
  static constexpr bool kIsBankSensitive = Scales::kExist;

  // All warps have the same rows of w, so all read the first warp's scale.
  __device__ QuantizingMainloop(const Params& params, Shared<Producer> stages,
                                typename MainloopBase<Scales>::State& state, uint32_t warp)
      : params_(params),
        quantizer_(params, stages.buffers, warp),
        w_scales_(state.scales, /*warp=*/0),
        stages_(params, stages, warp) {}

  __device__ void run(Accumulators& acc, const WorkTile& tile) {
    const uint32_t steps = tile.k_steps();
    if constexpr (!kHasGroups) row_scales_ = find_row_scales(tile);
    typename Quantizer::Step x = quantize();
#pragma unroll 1
    for (uint32_t step = 0; step < steps; ++step) {
      const uint32_t stage = stages_.stage();
      Accumulators partials;
      multiply(partials, x, step);
      const float2 x_scales = x.scales;
      const auto w = w_scales_.read(step, steps, NotComputed{});
      stages_.move_to_next();
      if (step + 1 < steps) x = quantize();
      ptx::wgmma_wait(partials);
      stages_.release(stage);
      promote(acc, partials, x_scales, w.of_weights(0).x);
    }
  }

  __device__ auto row_scales() const {
    if constexpr (kHasGroups) {
      return NotComputed{};
    } else {
      return row_scales_.values;
    }
  }

 private:
  // A kernel that scales in its K loop is for act_quant="group" alone.
  static constexpr bool kHasGroups = Scales::kExist;

  // A token's scale needs all of its row. The first steps come into the stages anyway, so only the
  // others are read twice from global memory.
  __device__ typename Quantizer::RowScales find_row_scales(const WorkTile& tile) const {
    if (params_.producer.x_source.mode == ActQuant::given) {
      return Quantizer::fixed(params_.scales.x_epilogue.at(/*expert=*/0, /*row=*/0));
    }
    const uint32_t staged = min(tile.k_steps(), Producer::kStages);
    float2 amax = quantizer_.amax_from(tile.row, staged * Shape::kK);
    stages_.look_ahead(staged, [&](uint32_t stage) { quantizer_.fetch(stage).raise(amax); });
    return quantizer_.scales_for(amax);
  }

  // From the current stage.
  __device__ typename Quantizer::Step quantize() const {
    const typename Quantizer::Rows rows = quantizer_.fetch(stages_.stage());
    if constexpr (kHasGroups) {
      float2 amax{};
      rows.raise(amax);
      return Quantizer::encode(rows, quantizer_.scales_for(amax));
    } else {
      return Quantizer::encode(rows, row_scales_);
    }
  }

  __device__ void multiply(Accumulators& partials, const typename Quantizer::Step& x,
                           uint32_t step) const {
    typename Quantizer::Fragments fragments;
    quantizer_.arrange(fragments, x, step * Shape::kK);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < Quantizer::kFragments; ++i) {
      ptx::wgmma<Shape::kN, DType::e4m3>(partials, fragments[i],
                                         stages_.b().moved(i * ptx::kWgmmaRowBytes), i > 0);
    }
    ptx::wgmma_commit();
  }

  __device__ static void promote(Accumulators& acc, const Accumulators& partials, float2 x_scales,
                                 float w_scale) {
    const float products[]{x_scales.x * w_scale, x_scales.y * w_scale};
#pragma unroll
    for (int i = 0; i < Shape::kAccumulators; ++i) {
      acc[i] += kHasGroups ? partials[i] * products[i / 2 % 2] : partials[i];
    }
  }

  const Params& params_;
  Quantizer quantizer_;
  typename Scales::StepReader w_scales_;
  StageReader<Producer> stages_;
  typename Quantizer::RowScales row_scales_;  // unless it has groups
};

}  // namespace mirgemm::sm90
