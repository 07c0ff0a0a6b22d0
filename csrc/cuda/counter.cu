#include "cuda/counter.h"
#include "cuda/launch.cuh"
#include "ptx/grid_dependency.cuh"

namespace mirgemm::gpu {
namespace {

// Unlike a memset, this lets the next kernel start early.
__global__ void clear_counter(uint32_t* counter) {
  ptx::let_next_kernel_start();
  ptx::wait_for_earlier_kernels();
  *counter = 0;
}

}  // namespace

uint32_t* new_counter(Runtime& runtime) {
  auto* counter = static_cast<uint32_t*>(runtime.scratch(sizeof(uint32_t)));
  launch<clear_counter>({.blocks = 1, .threads = 1, .starts_early = true}, runtime, counter);
  return counter;
}

}  // namespace mirgemm::gpu
