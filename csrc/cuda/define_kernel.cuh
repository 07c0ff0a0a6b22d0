// Defines the function of one catalogued kernel. config/instantiate.cpp writes the calls.
#pragma once

#include "cuda/launch.h"

// The host's pass needs only a kernel's signature, and would take long to read the rest.
#ifdef __CUDA_ARCH__
#define MIRGEMM_ON_DEVICE(...) __VA_ARGS__
#else
#define MIRGEMM_ON_DEVICE(...)
#endif

// The two ways to cap a kernel's registers. CUDA allows only one at a time.
#define MIRGEMM_BY_BLOCKS(Kernel) __launch_bounds__(Kernel::kThreads, Kernel::kMinBlocksPerSm)
#define MIRGEMM_LEAN(Kernel) __maxnreg__(kLeanRegisters)

// A back end's params.h provides Params, and its kernel.cuh KernelOf<id>, with its launch bounds
// and run().
#define MIRGEMM_DEFINE_KERNEL(backend, id, bounds, name)                             \
  namespace mirgemm {                                                                \
  __global__ void MIRGEMM_ON_DEVICE(bounds(backend::KernelOf<id>))                   \
      name(const __grid_constant__ backend::Params params) {                         \
    MIRGEMM_ON_DEVICE(backend::KernelOf<id>::run(params));                           \
  }                                                                                  \
  const gpu::EntryPoint name##_entry_point(id, reinterpret_cast<const void*>(name)); \
  }
