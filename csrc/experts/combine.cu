// The top-k sum on a GPU. A block takes a part of one token's columns, and a thread one packet of
// them. No shared memory, and no atomics.
#include "cuda/launch.h"
#include "experts/experts.h"
#include "ptx/grid_dependency.cuh"
#include "ptx/prefetch.cuh"
#include "ptx/warp.cuh"
#include "quantize/float_packet.cuh"

namespace mirgemm::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kRowsInFlight = 8;  // few routers choose more

// How each token's columns are cut into blocks.
struct Parts {
  uint32_t count;
  Divisor by_count;

  __device__ uint32_t token() const { return blockIdx.x / by_count; }
  __device__ uint32_t thread() const {
    return ((blockIdx.x - (token() * count)) * kThreads) + threadIdx.x;
  }
};

// For rows of whole packets. Left to aim at more blocks, ptxas would make each load wait its turn.
template <DType kType>
__global__ void __launch_bounds__(kThreads, /*blocks on an SM*/ 16 / bytes_of(kType))
    combine_kernel(const __grid_constant__ Combination combination, const Parts parts) {
  ptx::let_next_kernel_start();
  const uint32_t token = parts.token();
  const uint32_t packet = parts.thread();
  const uint32_t row_packets = static_cast<uint32_t>(combination.products.cols) / kPacketSize;
  const uint32_t top_k = combination.top_k;
  const int32_t* own_rows = combination.rows + (token * top_k);
  const auto* column = static_cast<const Packet<kType>*>(combination.products.data) + packet;
  if (combination.weights.data != nullptr && packet == 0) {
    ptx::prefetch_to_l2(combination.weights.row_data(token));  // the stacks have evicted them
  }
  ptx::wait_for_earlier_kernels();

  Floats sums{};
  for (uint32_t first = 0; first < top_k; first += kRowsInFlight) {
    // Each lane fetches one choice's row and weight, and the warp shares them.
    const uint32_t own = first + (threadIdx.x % kRowsInFlight);
    const int32_t own_row = own < top_k ? own_rows[own] : kNoRow;

    // Rows that the product wrote last are still in L2, and those from memory must not evict them.
    Packet<kType> packets[kRowsInFlight]{};
#pragma unroll
    for (int k = 0; k < kRowsInFlight; ++k) {
      const int32_t row = __shfl_sync(ptx::kAllLanes, own_row, k);
      if (!combination.has_row(row) || packet >= row_packets) continue;
      packets[k] = Packet<kType>::template load_whole</*kLastUse=*/true>(
          column + (uint64_t{row_packets} * static_cast<uint32_t>(row)));
    }
    const float own_weight = combination.has_row(own_row) ? combination.weight(token, own) : 0;
#pragma unroll
    for (int k = 0; k < kRowsInFlight; ++k) {
      const float weight = __shfl_sync(ptx::kAllLanes, own_weight, k);
      Floats values;
      packets[k].decode(values);
#pragma unroll
      for (int i = 0; i < kPacketSize; ++i) sums[i] = fmaf(weight, values[i], sums[i]);
    }
  }
  if (packet >= row_packets) return;
  static_cast<Packet<kType>*>(combination.y.data)[(uint64_t{token} * row_packets) + packet] =
      Packet<kType>::encode(sums);
}

// For any other rows: a thread for each element.
__global__ void __launch_bounds__(kThreads)
    combine_elements_kernel(const __grid_constant__ Combination combination, const Parts parts) {
  ptx::let_next_kernel_start();
  ptx::wait_for_earlier_kernels();
  if (parts.thread() < combination.products.cols) {
    combination.sum_into_y(parts.token(), parts.thread());
  }
}

auto kernel_for(DType dtype) {
  switch (dtype) {
    case DType::bf16: return combine_kernel<DType::bf16>;
    case DType::f16: return combine_kernel<DType::f16>;
    default: return combine_kernel<DType::f32>;
  }
}

}  // namespace

void combine(const Combination& combination, const DeviceInfo& device, Runtime& runtime) {
  const int64_t cols = combination.products.cols;
  const bool has_packets = cols % kPacketSize == 0;
  const auto parts =
      static_cast<uint32_t>(ceil_div(has_packets ? cols / kPacketSize : cols, kThreads));
  const LaunchShape shape{.blocks = int64_t{combination.tokens} * parts,
                          .threads = kThreads,
                          .starts_early = device.runs_sm90};
  launch(has_packets ? kernel_for(combination.y.dtype) : combine_elements_kernel, shape, runtime,
         combination, Parts{.count = parts, .by_count = Divisor(parts)});
}

}  // namespace mirgemm::gpu
