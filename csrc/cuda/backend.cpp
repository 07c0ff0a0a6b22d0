#include "cuda/backend.h"

#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

#include "cuda/probe.h"
#include "cuda/status.h"
#include "portable/backend.h"
#include "sm90/backend.h"

namespace mirgemm::gpu {
namespace {

constexpr bool kWithSm90 = MIRGEMM_WITH_SM90 != 0;

DeviceInfo describe(int device_index) {
  const auto attribute = [&](cudaDeviceAttr name) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, name, device_index), "describing the device");
    return value;
  };
  const int major = attribute(cudaDevAttrComputeCapabilityMajor);
  const int minor = attribute(cudaDevAttrComputeCapabilityMinor);
  if (!device_has_code()) {
    const std::string capability = std::to_string(major) + '.' + std::to_string(minor);
    throw std::runtime_error("mirgemm: cuda:" + std::to_string(device_index) +
                             " has compute capability " + capability +
                             ", and this build has kernels for " MIRGEMM_CUDA_ARCHS "; " +
                             (major < 8 ? "8.0 is the oldest that mirgemm supports"
                                        : "rebuild with TORCH_CUDA_ARCH_LIST=" + capability));
  }
  // Memory moves a bus width on both edges of its clock.
  const double memory_bytes_per_ms =
      2.0 * attribute(cudaDevAttrMemoryClockRate) * attribute(cudaDevAttrGlobalMemoryBusWidth) / 8;
  DeviceInfo device{
      .is_cuda = true,
      .processors = attribute(cudaDevAttrMultiProcessorCount),
      .runs_sm90 = kWithSm90 && major == 9 && minor == 0,
      .shared_bytes_per_block = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
      .memory_bytes_per_cycle = memory_bytes_per_ms / attribute(cudaDevAttrClockRate)};
  for (int size = 1; device.runs_sm90 && size <= kLargestCluster; ++size) {
    device.resident_clusters.at(size) = resident_clusters(size, device.shared_bytes_per_block);
  }
  return device;
}

}  // namespace

const DeviceInfo& activate(int device_index) {
  // A new thread has no context until a runtime call binds one, and encoding a tensor map is a
  // driver call.
  check(cudaSetDevice(device_index), "selecting the device");

  static std::mutex mutex;
  static std::map<int, DeviceInfo> devices;
  const std::scoped_lock lock(mutex);
  const auto known = devices.find(device_index);
  if (known != devices.end()) return known->second;
  return devices.emplace(device_index, describe(device_index)).first->second;
}

const char* built_architectures() { return MIRGEMM_CUDA_ARCHS; }

int toolkit_version() { return CUDART_VERSION; }

int blocks_per_sm(int kernel_id) {
  if constexpr (kWithSm90) {
    if (kKernels.at(kernel_id).is_hopper()) return sm90::blocks_per_sm(kernel_id);
  }
  return portable::blocks_per_sm(kernel_id);
}

void multiply(const Problem& problem, const Plan& plan, Runtime& runtime) {
  if constexpr (kWithSm90) {
    if (plan.candidate.kernel().is_hopper()) return sm90::multiply(problem, plan, runtime);
  }
  portable::multiply(problem, plan, runtime);
}

}  // namespace mirgemm::gpu
