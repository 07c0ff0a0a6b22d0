// A packet of an operand whose float type is known only at run time. Loading and decoding are
// separate steps, so that several operands' loads can be in flight together.
#pragma once

#include "cuda/packet.cuh"

namespace mirgemm::gpu {

using Floats = float[kPacketSize];

// Whether each packet can be loaded as vectors. An absent operand has none.
inline bool has_aligned_packets(const Matrix& matrix) {
  return matrix.data == nullptr || (matrix.col_stride == 1 && matrix.has_rows_on(kVectorBytes));
}

// In such a matrix, if its type is known.
template <DType kType>
__device__ inline const Packet<kType>* packets_of_row(const Matrix& matrix, uint32_t row) {
  const auto* data = static_cast<const uint8_t*>(matrix.data);
  return reinterpret_cast<const Packet<kType>*>(data + (row * matrix.row_stride * bytes_of(kType)));
}

class FloatPacket {
 public:
  __device__ static FloatPacket load_aligned(const void* address, DType dtype) {
    FloatPacket result{};
    result.halves_[0] = static_cast<const Narrow*>(address)[0];
    if (dtype == DType::f32) result.halves_[1] = static_cast<const Narrow*>(address)[1];
    return result;
  }

  // Up to `count` elements of any matrix, and then zeros. An absent one has only zeros.
  __device__ static FloatPacket load(const Matrix& matrix, int64_t row, int64_t col, int count) {
    FloatPacket result{};
    if (matrix.data == nullptr) return result;
    if (matrix.dtype == DType::f32) {
      return ptx::bit_cast<FloatPacket>(Packet<DType::f32>::load(matrix, row, col, count));
    }
    result.halves_[0] = Narrow::load(matrix, row, col, count);
    return result;
  }

  __device__ void decode(DType dtype, Floats& values) const {
    switch (dtype) {
      case DType::bf16: return halves_[0].decode(values);
      case DType::f16: return ptx::bit_cast<Packet<DType::f16>>(halves_[0]).decode(values);
      default: return ptx::bit_cast<Packet<DType::f32>>(*this).decode(values);
    }
  }

 private:
  using Narrow = Packet<DType::bf16>;  // as raw bits, it serves float16 too

  Narrow halves_[2];  // a 16-bit type fills the first
};

// The intrinsics keep the compiler from contracting these in some kernels and not in others.
struct Times {
  __device__ float operator()(float a, float b) const { return __fmul_rn(a, b); }
};
struct Plus {
  __device__ float operator()(float a, float b) const { return __fadd_rn(a, b); }
};

// Each value becomes op(value, operand).
template <DType kType, typename Op>
__device__ inline void combine(Floats& values, const Packet<kType>& packet, Op op) {
  Floats operands;
  packet.decode(operands);
#pragma unroll
  for (int j = 0; j < kPacketSize; ++j) values[j] = op(values[j], operands[j]);
}

template <typename Op>
__device__ inline void combine(Floats& values, const FloatPacket& packet, DType dtype, Op op) {
  Floats operands;
  packet.decode(dtype, operands);
  combine(values, Packet<DType::f32>::encode(operands), op);
}

}  // namespace mirgemm::gpu
