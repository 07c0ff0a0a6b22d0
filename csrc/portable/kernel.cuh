// The kernel that a portable catalogue entry describes: a block of its family, for one tile.
#pragma once

#include <type_traits>

#include "portable/config.cuh"
#include "portable/fma.cuh"
#include "portable/fused.cuh"
#include "portable/mma.cuh"
#include "portable/stream.cuh"

namespace mirgemm::portable {

template <int kId>
struct KernelOf {
  using C = Config<kId>;

  static constexpr int kThreads = C::kThreads;
  // 0 leaves the number of registers to ptxas, and 1 lets the large tiles have all of them.
  static constexpr int kMinBlocksPerSm = has_stages(C::kKernel) ? 1 : 0;

  using Block = std::conditional_t<
      has_stages(C::kKernel), std::conditional_t<C::kKernel.fuses(), FusedBlock<C>, MmaBlock<C>>,
      std::conditional_t<C::kKernel.uses_tensor_cores(), StreamBlock<C>, FmaBlock<C>>>;
  static_assert(sizeof(typename Block::Shared) == shared_bytes(C::kKernel));

  __device__ __forceinline__ static void run(const Params& params) {
    if constexpr (C::kUsesFp8Mma && !ptx::kHasFp8Mma) {
      __trap();  // the planner knows which code a GPU runs, and never gets here
    } else {
      extern __shared__ __align__(128) uint8_t shared_memory[];
      auto& shared = *reinterpret_cast<typename Block::Shared*>(shared_memory);
      const OutputTile tile = start_block<C>(params);
      if (tile.row_end > 0) Block(params, tile, shared).run();
    }
  }
};

}  // namespace mirgemm::portable
