// float32 products on tensor cores.
//
// A float32 is exactly the sum of three bfloat16 parts, each with the next 8 of its bits and all of
// its range. Of the nine products of two values' parts, six reach a float32 result.
//
// Tensor cores cut off the low bits of a sum instead of rounding, so a long one drifts towards
// zero. Each short run of K is therefore summed from zero, the largest product last, and then added
// to the total by ordinary instructions.
#pragma once

#include <cstdint>

#include "ptx/convert.cuh"

namespace mirgemm::gpu {

// Takes part `part` of two neighbours, counted from the largest, and leaves the rest of them.
//
// The first part is cut off, as rounding could overflow. The second is rounded, which keeps the
// products that are left out small and without bias. An infinity leaves NaN in both lesser parts.
__device__ inline uint32_t take_term(float& first, float& second, int part) {
  const uint32_t first_bits = __float_as_uint(first);
  const uint32_t second_bits = __float_as_uint(second);
  if (part == 1) {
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

// Calls multiply(part of one operand, part of the other) for the six products, smallest first.
template <typename Multiply>
__device__ inline void for_each_product(Multiply multiply) {
#pragma unroll
  for (int order = kBf16Terms - 1; order >= 0; --order) {
#pragma unroll
    for (int part = 0; part <= order; ++part) multiply(part, order - part);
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
