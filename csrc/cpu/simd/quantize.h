// quantize, by the rule of core/quantization.h.
//
// A thread that has a whole group finds its amax and encodes it while it is in cache. Groups that
// are split among threads take two passes, with each part's amax kept in between.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/dtype.h"
#include "core/operand.h"
#include "core/quantization.h"
#include "core/runtime.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/rows.h"
#include "cpu/simd/shuffle.h"
#include "cpu/simd/target.h"
#include "cpu/simd/vector.h"
#include "cpu/slices.h"

MIRGEMM_TARGET_BEGIN
namespace mirgemm::cpu::MIRGEMM_ISA {

// infinity_to_nan, for a vector.
MIRGEMM_INLINE Floats infinities_to_nan(Floats values) { return (values * 0.0F) + values; }

MIRGEMM_INLINE Floats magnitudes_or_nan(Floats values) {
  return as<Floats>(magnitude_bits(infinities_to_nan(values)));
}

inline float amax_of(const Matrix& x, const Slice& slice) {
  Step amax{};
  for (Slice::Run run = slice.first_run(); run.left > 0; run = slice.run_after(run)) {
    read_steps(x, run.row, run.cols, [&](int64_t /*offset*/, const Step& step, int64_t /*count*/) {
      amax.low = larger(amax.low, magnitudes_or_nan(step.low));
      amax.high = larger(amax.high, magnitudes_or_nan(step.high));
    });
  }
  return max_of_lanes(larger(amax.low, amax.high));
}

template <DType kType>
void encode_slice_as(const QuantizeProblem& problem, const Slice& slice, float scale) {
  const float inverse = 1.0F / scale;
  for (Slice::Run run = slice.first_run(); run.left > 0; run = slice.run_after(run)) {
    uint8_t* q = problem.q + (run.row * problem.q_row_stride) + run.cols.begin;
    read_steps(problem.x, run.row, run.cols, [=](int64_t offset, const Step& step, int64_t count) {
      const Step finite{.low = infinities_to_nan(step.low), .high = infinities_to_nan(step.high)};
      write_step_of<kType>(q, offset, times(finite, inverse), count);
    });
  }
}

inline void encode_slice(const QuantizeProblem& problem, const Slice& slice, float scale) {
  if (problem.rule.dtype == DType::e4m3) {
    encode_slice_as<DType::e4m3>(problem, slice, scale);
  } else {
    encode_slice_as<DType::e5m2>(problem, slice, scale);
  }
}

inline void scale_and_encode(const QuantizeProblem& problem, const Slice& slice, float group_amax) {
  const float scale = problem.rule.scale(group_amax);
  if (slice.part == 0) problem.computed_at(slice.grid_row, slice.grid_col) = scale;
  encode_slice(problem, slice, scale);
}

inline void quantize(const QuantizeProblem& problem, Runtime& runtime) {
  const Slices slices(problem.groups, runtime);
  const int64_t parts = slices.parts();
  if (problem.given.data != nullptr) {
    slices.for_each([&](const Slice& slice) {
      encode_slice(problem, slice, problem.given.at_block(slice.grid_row, slice.grid_col));
    });
  } else if (parts == 1) {
    slices.for_each(
        [&](const Slice& slice) { scale_and_encode(problem, slice, amax_of(problem.x, slice)); });
  } else {
    auto* amaxes = static_cast<float*>(
        runtime.scratch(problem.groups.count() * parts * int64_t{sizeof(float)}));
    slices.for_each([&](const Slice& slice) {
      amaxes[(slice.group * parts) + slice.part] = amax_of(problem.x, slice);
    });
    slices.for_each([&](const Slice& slice) {
      const float* of_group = amaxes + (slice.group * parts);
      scale_and_encode(problem, slice, *std::max_element(of_group, of_group + parts));
    });
  }
}

}  // namespace mirgemm::cpu::MIRGEMM_ISA
MIRGEMM_TARGET_END
