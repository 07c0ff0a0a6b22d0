#include "cuda/launch.h"

#include <atomic>

#include "config/backend.h"
#include "cuda/device.h"
#include "cuda/status.h"

namespace mirgemm::gpu {
namespace {

struct Entry {
  const void* function = nullptr;
  SharedMemoryRequest request;
};

constinit std::array<Entry, kKernels.size()> entries;

const void* prepared_function(int kernel_id, int shared_bytes) {
  Entry& entry = entries.at(kernel_id);
  entry.request.make_once(entry.function, shared_bytes);
  return entry.function;
}

}  // namespace

void SharedMemoryRequest::make_once(const void* function, int bytes) {
  const int context = context_number();
  const uint64_t bit = context < 64 ? uint64_t{1} << context : 0;
  const std::atomic_ref contexts(contexts_);
  if ((contexts & bit) != 0) return;
  check(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "reserving shared memory");
  contexts |= bit;
}

EntryPoint::EntryPoint(int kernel_id, const void* function) noexcept {
  entries[kernel_id].function = function;
}

void launch_function(const void* function, const LaunchShape& shape, const Runtime& runtime,
                     const void* const* arguments) {
  std::array<cudaLaunchAttribute, 2> attributes{};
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
                                  .attrs = attributes.data(),
                                  .numAttrs = count};
  check(cudaLaunchKernelExC(&config, function, const_cast<void**>(arguments)),
        "launching a kernel");
}

uint32_t* zeroed_words(int64_t count, Runtime& runtime) {
  const int64_t bytes = count * int64_t{sizeof(uint32_t)};
  auto* words = static_cast<uint32_t*>(runtime.scratch(bytes));
  check(cudaMemsetAsync(words, 0, bytes, static_cast<cudaStream_t>(runtime.stream())),
        "clearing scratch memory");
  return words;
}

void launch(const Plan& plan, const Runtime& runtime, const void* params, bool starts_early) {
  const Candidate& candidate = plan.candidate;
  const Resources resources = candidate.backend->resources(candidate);
  launch_function(prepared_function(candidate.kernel_id, resources.shared_bytes),
                  {.blocks = plan.blocks,
                   .threads = resources.threads,
                   .shared_bytes = resources.shared_bytes,
                   .cluster_blocks = candidate.cluster(),
                   .starts_early = starts_early},
                  runtime, &params);
}

int blocks_per_sm(const Candidate& candidate) {
  const Resources resources = candidate.backend->resources(candidate);
  int blocks = 0;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(
            &blocks, prepared_function(candidate.kernel_id, resources.shared_bytes),
            resources.threads, resources.shared_bytes),
        "counting the blocks on an SM");
  return blocks;
}

}  // namespace mirgemm::gpu
