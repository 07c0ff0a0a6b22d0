// Copies a matrix whose rows are dense into aligned rows. Each thread writes one vector, which it
// puts together from aligned words.
#include "cuda/copy.h"
#include "cuda/launch.h"
#include "cuda/packet.cuh"
#include "ptx/grid_dependency.cuh"

namespace mirgemm::gpu {
namespace {

constexpr int kAlignThreads = 256;

__global__ void __launch_bounds__(kAlignThreads)
    align_rows_kernel(const Matrix from, const Matrix to, const int64_t row_vectors) {
  using Vector = Packet<DType::e4m3, kVectorBytes>;  // any bytes
  constexpr int kWordBytes = sizeof(uint32_t);
  ptx::let_next_kernel_start();
  const int64_t index = int64_t{blockIdx.x} * kAlignThreads + threadIdx.x;
  const int64_t row = index / row_vectors;
  const int64_t byte = (index - row * row_vectors) * kVectorBytes;
  const int64_t left = from.cols * bytes_of(from.dtype) - byte;
  ptx::wait_for_earlier_kernels();
  if (row >= from.rows) return;

  const uint8_t* first = from.row_data(row) + byte;
  auto* target = const_cast<uint8_t*>(to.row_data(row));
  // Words would reach beyond the row.
  if (left < kVectorBytes + kWordBytes)
    return Vector::gather(first, 1, left).store(target, byte, left);

  const uint32_t shift = reinterpret_cast<uintptr_t>(first) % kWordBytes;
  const auto* words = reinterpret_cast<const uint32_t*>(first - shift);
  Vector vector;
#pragma unroll
  for (int i = 0; i < kVectorBytes / kWordBytes; ++i) {
    vector.words[i] = __funnelshift_r(words[i], words[i + 1], shift * 8);
  }
  *reinterpret_cast<Vector*>(target + byte) = vector;
}

}  // namespace

void align_rows(const Matrix& from, const Matrix& to, const DeviceInfo& device, Runtime& runtime) {
  const int64_t row_vectors = ceil_div(from.cols * bytes_of(from.dtype), kVectorBytes);
  launch(align_rows_kernel,
         {.blocks = ceil_div(from.rows * row_vectors, kAlignThreads),
          .threads = kAlignThreads,
          .starts_early = device.runs_sm90},
         runtime, from, to, row_vectors);
}

}  // namespace mirgemm::gpu
