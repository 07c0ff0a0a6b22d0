// CUDA errors as exceptions.
#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

namespace mirgemm::gpu {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("mirgemm: CUDA error while ") + action + ": " +
                           cudaGetErrorString(status));
}

}  // namespace mirgemm::gpu
