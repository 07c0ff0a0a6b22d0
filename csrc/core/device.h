// What the planner knows about a device.
#pragma once

#include <array>
#include <cstdint>

namespace mirgemm {

// In rising order: a processor that has one has all before it.
enum class CpuIsa : uint8_t { generic, avx2, avx512 };

inline constexpr int kWarpThreads = 32;
inline constexpr int kLargestCluster = 8;
inline constexpr int kFirstFp8Capability = 89;

struct DeviceInfo {
  bool is_cuda = false;
  int processors = 1;  // SMs, or CPU threads

  CpuIsa isa = CpuIsa::generic;

  // As 10 * major + minor: the GPU's, and that of the portable code that this build runs on it.
  int capability = 0;
  int code_capability = 0;

  bool runs_sm90 = false;  // a Hopper GPU, and this build holds its kernels
  int shared_bytes_per_block = 0;
  double memory_bytes_per_cycle = 0;  // of the whole device, in SM cycles

  // By its size, how many clusters of one block for each SM run at once. A cluster must lie within
  // one of the GPU's uneven groups of SMs, so some SMs stay out of reach.
  std::array<int, kLargestCluster + 1> resident_clusters{};

  // Hopper and the datacentre Blackwells take FP8 mma.sync too, but convert its operands to
  // float16.
  [[nodiscard]] constexpr bool has_fp8_mma() const {
    return capability == kFirstFp8Capability || capability / 10 == 12;
  }

  // The peak of one SM in bfloat16, by the data sheets. That of a GeForce card is half of this.
  [[nodiscard]] constexpr int tensor_flops_per_cycle() const {
    if (capability / 10 == 10) return 8192;
    if (capability == 90) return 4096;
    return capability == 80 ? 2048 : 1024;
  }

  bool operator==(const DeviceInfo&) const = default;
};

// The SXM cards, for planning without a GPU.
inline constexpr DeviceInfo kH100{.is_cuda = true,
                                  .processors = 132,
                                  .capability = 90,
                                  .code_capability = 90,
                                  .runs_sm90 = true,
                                  .shared_bytes_per_block = 227 * 1024,
                                  .memory_bytes_per_cycle = 1693,
                                  .resident_clusters = {0, 132, 66, 39, 30, 22, 17, 15, 15}};
inline constexpr DeviceInfo kA100{.is_cuda = true,
                                  .processors = 108,
                                  .capability = 80,
                                  .code_capability = 80,
                                  .shared_bytes_per_block = 163 * 1024,
                                  .memory_bytes_per_cycle = 1446};

}  // namespace mirgemm
