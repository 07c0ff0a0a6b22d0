// CUDA errors as exceptions.
#pragma once

#include <cuda_runtime_api.h>

namespace mirgemm::gpu {

// Not inline, so that CUDA sources need not read <string>.
[[noreturn]] void throw_error(cudaError_t status, const char* action);

inline void check(cudaError_t status, const char* action) {
  if (status != cudaSuccess) throw_error(status, action);
}

}  // namespace mirgemm::gpu
