// bf16x3: float32 products on tensor cores.
//
// A float32 is exactly the sum of three bfloat16 terms, each with the next 8 of its bits and all of
// its range. Of the nine products of two values' terms, six reach a float32 result.
//
// Tensor cores cut off the low bits of a sum instead of rounding, so a long one drifts towards
// zero. Each short run of K is therefore summed from zero, the largest product last, and then added
// to the total by ordinary instructions.
#pragma once

#include <cstdint>

#include "ptx/convert.cuh"

namespace mirgemm::gpu {

// Takes term `term` of two neighbours, counted from the largest, and leaves the rest of them.
//
// The first term is cut off, as rounding could overflow. The second is rounded, which keeps the
// products that are left out small and without bias. An infinity leaves NaN in both lesser terms.
__device__ inline uint32_t take_term(float& first, float& second, int term) {
  const uint32_t first_bits = __float_as_uint(first);
  const uint32_t second_bits = __float_as_uint(second);
  if (term == 1) {
    const uint32_t pair = ptx::pack<DType::bf16>(first, second);
    const float2 taken = ptx::unpack<DType::bf16>(pair);
    first -= taken.x;
    second -= taken.y;
    return pair;
  }
  first -= __uint_as_float(first_bits & 0xFFFF0000);
  second -= __uint_as_float(second_bits & 0xFFFF0000);
  return __byte_perm(first_bits, second_bits, 0x7632);
}

// Calls multiply(term of one operand, term of the other) for the six products, smallest first.
template <typename Multiply>
__device__ inline void for_each_product(Multiply multiply) {
#pragma unroll
  for (int order = kBf16Terms - 1; order >= 0; --order) {
#pragma unroll
    for (int term = 0; term <= order; ++term) multiply(term, order - term);
  }
}

// Adds a run's sum to the total, and leaves in it what the total could not hold. The next run
// starts from there, so that the error does not grow with K.
__device__ inline void add_and_carry(float& total, float& run) {
  const float sum = total + run;
  run -= sum - total;
  total = sum;
}

}  // namespace mirgemm::gpu
