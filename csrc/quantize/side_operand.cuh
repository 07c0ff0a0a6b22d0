// A thread's share of an optional operand of any float type, such as a norm's weight.
//
// With one packet for each thread, rows are few and latency counts: the operand is likely still in
// memory, so it is fetched at the start. With more it is likely cached, and is loaded only where it
// is used, as registers are short.
#pragma once

#include "ptx/prefetch.cuh"
#include "quantize/float_packet.cuh"
#include "quantize/row_split.h"

namespace mirgemm::gpu {

template <int kPackets>
class SideOperand {
 public:
  // The matrix has aligned packets, and is a kernel's __grid_constant__ parameter.
  __device__ SideOperand(const Matrix& matrix, uint32_t row, const RowShare& share)
      : matrix_(matrix), row_(row), share_(share) {}

  // May come before the wait for earlier kernels.
  __device__ void prefetch() const {
    if (loads_early()) ptx::prefetch_to_l2(early_address());
  }

  __device__ void start_loading() {
    if (loads_early()) early_ = FloatPacket::load_aligned(early_address(), matrix_.dtype);
  }

  // Each value becomes op(value, operand), if there is an operand. It is zero beyond the row.
  template <typename Op>
  __device__ void apply(Floats (&values)[kPackets], Op op) const {
    if (matrix_.data == nullptr) return;
    if constexpr (kPackets == 1) {
      combine(values[0], early_, matrix_.dtype, op);
    } else {
      switch (matrix_.dtype) {
        case DType::bf16: return load_and_apply<DType::bf16>(values, op);
        case DType::f16: return load_and_apply<DType::f16>(values, op);
        default: return load_and_apply<DType::f32>(values, op);
      }
    }
  }

 private:
  __device__ bool loads_early() const {
    return kPackets == 1 && matrix_.data != nullptr && share_.has(0);
  }

  __device__ const void* early_address() const {
    return matrix_.row_data(row_) +
           (size_t{share_.packet(0)} * kPacketSize * bytes_of(matrix_.dtype));
  }

  template <DType kType, typename Op>
  __device__ void load_and_apply(Floats (&values)[kPackets], Op op) const {
    const Packet<kType>* packets = packets_of_row<kType>(matrix_, row_);
#pragma unroll
    for (int i = 0; i < kPackets; ++i) {
      Packet<kType> packet{};
      if (share_.has(i)) packet = packets[share_.packet(i)];
      combine(values[i], packet, op);
    }
  }

  const Matrix& matrix_;
  uint32_t row_;
  RowShare share_;
  FloatPacket early_{};
};

}  // namespace mirgemm::gpu
