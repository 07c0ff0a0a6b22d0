#include "cuda/probe.h"
#include "cuda/status.h"

namespace mirgemm::gpu {
namespace {

// Compiled for the same architectures as every portable kernel.
__global__ void probe() {}

}  // namespace

int code_capability() {
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, probe);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    return 0;
  }
  check(status, "loading the kernels");
  return attributes.ptxVersion;
}

int resident_clusters(int cluster_blocks, int shared_bytes) {
  check(cudaFuncSetAttribute(probe, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
        "reserving shared memory");
  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeClusterDimension;
  attribute.val.clusterDim = {static_cast<unsigned>(cluster_blocks), 1, 1};
  const cudaLaunchConfig_t config{.gridDim = dim3(cluster_blocks),
                                  .blockDim = dim3(1),
                                  .dynamicSmemBytes = static_cast<size_t>(shared_bytes),
                                  .stream = nullptr,
                                  .attrs = &attribute,
                                  .numAttrs = 1};
  int clusters = 0;
  check(cudaOccupancyMaxActiveClusters(&clusters, probe, &config), "counting clusters");
  return clusters;
}

}  // namespace mirgemm::gpu
