// The GPU and the build, behind a header that needs no CUDA toolkit.
#pragma once

#include "core/device.h"

namespace mirgemm::gpu {

// Readies this thread for launches on a device, and describes what it can use of that device. A
// context of the caller's, such as a green one with fewer SMs, stays current. Throws if the build
// holds no code that the device can run.
const DeviceInfo& activate(int device_index);

// Of the context that this thread activated last. They are numbered from 0 as they are first seen.
int context_number();

// As TORCH_CUDA_ARCH_LIST spells them.
const char* built_architectures();

// The CUDA version that the library was built with, as CUDART_VERSION.
int toolkit_version();

}  // namespace mirgemm::gpu
