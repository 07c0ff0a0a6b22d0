// What the planner knows about a device.
#pragma once

#include <cstdint>

namespace mirgemm {

// In rising order: a processor that has one has all before it.
enum class CpuIsa : uint8_t { generic, avx2, avx512 };

struct DeviceInfo {
  bool is_cuda = false;
  int processors = 1;  // SMs, or CPU threads

  CpuIsa isa = CpuIsa::generic;

  bool runs_sm90 = false;  // a Hopper GPU, and this build holds its kernels
  int shared_bytes_per_block = 0;
  double memory_bytes_per_cycle = 0;  // of the whole device, in SM cycles
};

// The SXM cards, for planning without a GPU.
inline constexpr DeviceInfo kH100{.is_cuda = true,
                                  .processors = 132,
                                  .runs_sm90 = true,
                                  .shared_bytes_per_block = 227 * 1024,
                                  .memory_bytes_per_cycle = 1693};
inline constexpr DeviceInfo kA100{.is_cuda = true,
                                  .processors = 108,
                                  .shared_bytes_per_block = 163 * 1024,
                                  .memory_bytes_per_cycle = 1446};

}  // namespace mirgemm
