// Brings the chosen experts' weights into L2 while memory would otherwise idle between launches.
#pragma once

#include "core/choices.h"
#include "ptx/prefetch.cuh"

namespace mirgemm::gpu {

// For all threads of `blocks` blocks, of which this is number `block`. Blocks take rows in turn, as
// one SM could not ask for them as fast as memory delivers. Any ids are safe, even stale ones.
__device__ inline void prefetch_weights(const WeightPrefetch& prefetch, uint32_t block,
                                        uint32_t blocks) {
  if (!prefetch.exists()) return;
  const Choices& choices = prefetch.choices;
  const auto rows = static_cast<uint32_t>(prefetch.w.values.rows);
#pragma unroll 1
  for (uint32_t index = (threadIdx.x * blocks) + block; index < choices.count() * rows;
       index += blockDim.x * blocks) {
    const uint32_t choice = index / prefetch.by_rows;
    const uint32_t expert = choices.expert_of(choices.id(choice));
    if (expert == kNoExpert) continue;
    ptx::prefetch_bytes_to_l2(prefetch.w.values_of(expert).row_data(index - (choice * rows)),
                              prefetch.row_bytes);
  }
}

}  // namespace mirgemm::gpu
