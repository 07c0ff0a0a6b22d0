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
#include "cpu/patches.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/rows.h"
#include "cpu/simd/shuffle.h"
#include "cpu/simd/target.h"
#include "cpu/simd/vector.h"

MIRGEMM_TARGET_BEGIN
namespace mirgemm::cpu::MIRGEMM_ISA {

// infinity_to_nan, for a vector.
MIRGEMM_INLINE Floats infinities_to_nan(Floats values) { return (values * 0.0F) + values; }

MIRGEMM_INLINE Floats magnitudes_or_nan(Floats values) {
  return as<Floats>(magnitude_bits(infinities_to_nan(values)));
}

inline float amax_of(const Matrix& x, const Patch& patch) {
  Step amax{};
  for (Patch::Run run = patch.first_run(); run.left > 0; run = patch.run_after(run)) {
    read_steps(x, run.row, run.cols, [&](int64_t /*offset*/, const Step& step, int64_t /*count*/) {
      amax.low = larger(amax.low, magnitudes_or_nan(step.low));
      amax.high = larger(amax.high, magnitudes_or_nan(step.high));
    });
  }
  return max_of_lanes(larger(amax.low, amax.high));
}

template <DType kType>
void encode_patch_as(const QuantizeProblem& problem, const Patch& patch, float scale) {
  const float inverse = 1.0F / scale;
  for (Patch::Run run = patch.first_run(); run.left > 0; run = patch.run_after(run)) {
    uint8_t* q = problem.q + (run.row * problem.q_row_stride) + run.cols.begin;
    read_steps(problem.x, run.row, run.cols, [=](int64_t offset, const Step& step, int64_t count) {
      const Step finite{.low = infinities_to_nan(step.low), .high = infinities_to_nan(step.high)};
      write_step_of<kType>(q, offset, times(finite, inverse), count);
    });
  }
}

inline void encode_patch(const QuantizeProblem& problem, const Patch& patch, float scale) {
  if (problem.rule.dtype == DType::e4m3) {
    encode_patch_as<DType::e4m3>(problem, patch, scale);
  } else {
    encode_patch_as<DType::e5m2>(problem, patch, scale);
  }
}

inline void scale_and_encode(const QuantizeProblem& problem, const Patch& patch, float group_amax) {
  const float scale = problem.rule.scale(group_amax);
  if (patch.part == 0) problem.computed.cell(patch.grid_row, patch.grid_col) = scale;
  encode_patch(problem, patch, scale);
}

inline void quantize(const QuantizeProblem& problem, Runtime& runtime) {
  const Patches patches(problem.groups, runtime);
  const int64_t parts = patches.parts();
  if (problem.given.data != nullptr) {
    patches.for_each([&](const Patch& patch) {
      encode_patch(problem, patch, problem.given.cell(patch.grid_row, patch.grid_col));
    });
  } else if (parts == 1) {
    patches.for_each(
        [&](const Patch& patch) { scale_and_encode(problem, patch, amax_of(problem.x, patch)); });
  } else {
    auto* amaxes = static_cast<float*>(
        runtime.scratch(problem.groups.count() * parts * int64_t{sizeof(float)}));
    patches.for_each([&](const Patch& patch) {
      amaxes[(patch.group * parts) + patch.part] = amax_of(problem.x, patch);
    });
    patches.for_each([&](const Patch& patch) {
      const float* of_group = amaxes + (patch.group * parts);
      scale_and_encode(problem, patch, *std::max_element(of_group, of_group + parts));
    });
  }
}

}  // namespace mirgemm::cpu::MIRGEMM_ISA
MIRGEMM_TARGET_END
