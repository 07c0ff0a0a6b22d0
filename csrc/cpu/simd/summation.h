// Sums for float32 operands, whose error must not grow with K: short runs of terms are summed
// plainly, and the runs with Kahan's compensation.
#pragma once

#include <cstdint>

#include "core/scalar.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/target.h"
#include "cpu/simd/vector.h"

MIRGEMM_TARGET_BEGIN
namespace mirgemm::cpu::MIRGEMM_ISA {

// Equal terms all round the same way, and cost a run up to 2e-8 of its sum each.
inline constexpr int64_t kShortRunTerms = 32;

// `carry` holds what rounding has kept out of `total`, and joins the next term.
MIRGEMM_INLINE void add_compensated(Floats& total, Floats& carry, Floats term) {
  const Floats owed = term + carry;
  const Floats sum = total + owed;
  const Floats lost = owed - (sum - total);
  total = sum;
  // The carry of an infinite total would turn it into NaN.
  carry = magnitude_bits(lost) < int32_t{kInfinityBits} ? lost : Floats{};
}

}  // namespace mirgemm::cpu::MIRGEMM_ISA
MIRGEMM_TARGET_END
