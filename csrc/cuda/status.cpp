#include "cuda/status.h"

#include <stdexcept>
#include <string>

namespace mirgemm::gpu {

void throw_error(cudaError_t status, const char* action) {
  throw std::runtime_error(std::string("mirgemm: CUDA error while ") + action + ": " +
                           cudaGetErrorString(status));
}

}  // namespace mirgemm::gpu
