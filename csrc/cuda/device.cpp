#include "cuda/device.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

#include "cuda/driver.h"
#include "cuda/probe.h"
#include "cuda/status.h"

namespace mirgemm::gpu {
namespace {

constexpr bool kWithSm90 = MIRGEMM_WITH_SM90 != 0;

// The driver functions that ask about the current context.
struct ContextQueries {
  DriverFunction<decltype(cuCtxGetCurrent)> current{"cuCtxGetCurrent"};
  DriverFunction<decltype(cuCtxGetDevice)> device{"cuCtxGetDevice"};
  DriverFunction<decltype(cuCtxGetId)> id{"cuCtxGetId"};
  DriverFunction<decltype(cuCtxGetDevResource)> resource{"cuCtxGetDevResource"};
};

const ContextQueries& queries() {
  static const ContextQueries functions;
  return functions;
}

// A new thread has no context until a runtime call binds one, and encoding a tensor map needs one.
// cudaSetDevice binds the primary context, so it must not be called over another of this device.
CUcontext bind_context(int device_index) {
  CUcontext context = nullptr;
  CUdevice device = CU_DEVICE_INVALID;
  queries().current(&context);
  if (context != nullptr) queries().device(&device);
  if (device != device_index) {
    check(cudaSetDevice(device_index), "selecting the device");
    queries().current(&context);
  }
  return context;
}

int usable_sms(CUcontext context) {
  CUdevResource resource{};
  queries().resource(context, &resource, CU_DEV_RESOURCE_TYPE_SM);
  return static_cast<int>(resource.sm.smCount);
}

DeviceInfo describe(int device_index, CUcontext context) {
  const auto attribute = [&](cudaDeviceAttr name) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, name, device_index), "describing the device");
    return value;
  };
  const int major = attribute(cudaDevAttrComputeCapabilityMajor);
  const int minor = attribute(cudaDevAttrComputeCapabilityMinor);
  const int code = code_capability();
  if (code == 0) {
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
      .processors = usable_sms(context),
      .capability = (10 * major) + minor,
      .code_capability = code,
      .runs_sm90 = kWithSm90 && major == 9 && minor == 0,
      .shared_bytes_per_block = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
      .memory_bytes_per_cycle = memory_bytes_per_ms / attribute(cudaDevAttrClockRate)};
  for (int size = 1; device.runs_sm90 && size <= kLargestCluster; ++size) {
    device.resident_clusters.at(size) =
        std::min(resident_clusters(size, device.shared_bytes_per_block), device.processors / size);
  }
  return device;
}

struct Context {
  unsigned long long id;  // the driver's, which it never uses twice
  int number;
  DeviceInfo device;
};

thread_local const Context* active_context = nullptr;

}  // namespace

const DeviceInfo& activate(int device_index) {
  CUcontext context = bind_context(device_index);
  unsigned long long id = 0;
  queries().id(context, &id);
  if (active_context == nullptr || active_context->id != id) {
    static std::mutex mutex;
    static std::map<unsigned long long, Context> known;
    const std::scoped_lock lock(mutex);
    if (!known.contains(id)) {
      const int number = static_cast<int>(known.size());
      known.emplace(id,
                    Context{.id = id, .number = number, .device = describe(device_index, context)});
    }
    active_context = &known.at(id);
  }
  return active_context->device;
}

int context_number() { return active_context->number; }

const char* built_architectures() { return MIRGEMM_CUDA_ARCHS; }

int toolkit_version() { return CUDART_VERSION; }

}  // namespace mirgemm::gpu
