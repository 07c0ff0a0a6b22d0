// A kernel for two float operands does not care which is x and which w, only which is wgmma's a,
// with 64 rows for each warpgroup, and which its b.
#pragma once

#include "ptx/wgmma.cuh"
#include "sm90/block.cuh"

namespace mirgemm::sm90::floats {

template <typename C>
__device__ inline ptx::Transposed transposed_operands(const Params& params) {
  const bool x = params.x_form.is_transposed;
  const bool w = params.w_form.is_transposed;
  return {.a = C::kSwapAB ? w : x, .b = C::kSwapAB ? x : w};
}

// Of the first stage.
template <typename C>
__device__ inline const uint8_t* a_tile(const SharedMemory<C>& shared) {
  return C::kSwapAB ? shared.stages[0].w : shared.stages[0].x[0];
}

template <typename C>
__device__ inline const uint8_t* b_tile(const SharedMemory<C>& shared) {
  return C::kSwapAB ? shared.stages[0].x[0] : shared.stages[0].w;
}

}  // namespace mirgemm::sm90::floats
