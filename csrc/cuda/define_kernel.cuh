// Defines the function of one catalogued kernel. config/instantiate.cpp writes the calls.
#pragma once

#include "cuda/launch.h"

// A back end's kernel.cuh provides Params, and KernelOf<id> with its launch bounds and run().
#define MIRGEMM_DEFINE_KERNEL(backend, id, name)                                     \
  namespace mirgemm {                                                                \
  __global__ void __launch_bounds__(backend::KernelOf<id>::kThreads,                 \
                                    backend::KernelOf<id>::kMinBlocksPerSm)          \
      name(const __grid_constant__ backend::Params params) {                         \
    backend::KernelOf<id>::run(params);                                              \
  }                                                                                  \
  const gpu::EntryPoint name##_entry_point(id, reinterpret_cast<const void*>(name)); \
  }
