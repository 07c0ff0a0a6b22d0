#include "cuda/probe.h"
#include "cuda/status.h"

namespace mirgemm::gpu {
namespace {

// Compiled for the same architectures as every portable kernel.
__global__ void probe() {}

}  // namespace

bool device_has_code() {
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, probe);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    return false;
  }
  check(status, "loading the kernels");
  return true;
}

}  // namespace mirgemm::gpu
