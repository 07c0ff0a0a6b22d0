// From a catalogue entry to a launched kernel.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <cstdint>
#include <utility>

#include "core/runtime.h"
#include "cuda/status.h"
#include "plan/catalogue.h"

namespace mirgemm::gpu {

struct LaunchShape {
  int64_t blocks = 0;
  int threads = 0;
  int shared_bytes = 0;  // the same at every launch of a kernel
  int cluster_blocks = 1;
  bool starts_early = false;  // the kernel calls ptx::wait_for_earlier_kernels
};

// Lifts the default limit of 48 KB, once for each kernel and device.
template <auto kKernel>
void allow_shared_bytes(int bytes) {
  static std::atomic<uint64_t> done_devices{0};
  if (bytes <= 48 * 1024) return;
  int device = 0;
  check(cudaGetDevice(&device), "finding the device");
  const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
  if ((done_devices & bit) != 0) return;
  check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "reserving shared memory");
  done_devices |= bit;
}

template <auto kKernel, typename... Arguments>
void launch(const LaunchShape& shape, const Runtime& runtime, const Arguments&... arguments) {
  allow_shared_bytes<kKernel>(shape.shared_bytes);
  cudaLaunchAttribute attributes[2]{};
  unsigned count = 0;
  if (shape.cluster_blocks > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(shape.cluster_blocks), 1, 1};
  }
  if (shape.starts_early) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t config{.gridDim = dim3(shape.blocks),
                                  .blockDim = dim3(shape.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes),
                                  .stream = static_cast<cudaStream_t>(runtime.stream()),
                                  .attrs = attributes,
                                  .numAttrs = count};
  check(cudaLaunchKernelEx(&config, kKernel, arguments...), "launching a kernel");
}

// How many blocks of a kernel fit on one SM of the current device.
template <auto kKernel>
int occupancy(int threads, int shared_bytes) {
  allow_shared_bytes<kKernel>(shared_bytes);
  int blocks = 0;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kKernel, threads, shared_bytes),
        "counting the blocks on an SM");
  return blocks;
}

// Visits a Launcher<kernel_id>. It instantiates Launcher for every catalogue entry of one family
// and scaling, which is the share of one translation unit.
template <template <int> typename Launcher, Family kFamily, Scaling kScaling, typename Visit>
void visit_launcher(int kernel_id, const Visit& visit) {
  const auto run_if_planned = [&]<int kId>(std::integral_constant<int, kId>) {
    if constexpr (kKernels[kId].family == kFamily && kKernels[kId].scaling == kScaling) {
      if (kernel_id == kId) return visit(Launcher<kId>{}), true;
    }
    return false;
  };
  const auto search = [&]<int... kIds>(std::integer_sequence<int, kIds...>) {
    return (run_if_planned(std::integral_constant<int, kIds>{}) || ...);
  };
  if (!search(std::make_integer_sequence<int, kKernels.size()>{})) {
    throw std::logic_error("mirgemm: the planned kernel is not in this translation unit");
  }
}

template <template <int> typename Launcher, Family kFamily, Scaling kScaling, typename... Arguments>
void dispatch(int kernel_id, const Arguments&... arguments) {
  visit_launcher<Launcher, kFamily, kScaling>(
      kernel_id, [&](auto launcher) { decltype(launcher)::run(arguments...); });
}

template <template <int> typename Launcher, Family kFamily, Scaling kScaling>
int blocks_per_sm(int kernel_id) {
  int blocks = 0;
  visit_launcher<Launcher, kFamily, kScaling>(
      kernel_id, [&](auto launcher) { blocks = decltype(launcher)::blocks_per_sm(); });
  return blocks;
}

}  // namespace mirgemm::gpu
