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

// In such a matrix.
__device__ inline const uint8_t* packet_address(const Matrix& matrix, uint32_t row,
                                                uint32_t packet) {
  return matrix.row_data(row) + (size_t{packet} * kPacketSize * bytes_of(matrix.dtype));
}

// The same where the type is known.
template <DType kType>
__device__ inline const Packet<kType>* packets_of_row(const Matrix& matrix, uint32_t row) {
  const auto* data = static_cast<const uint8_t*>(matrix.data);
  return reinterpret_cast<const Packet<kType>*>(data + (row * matrix.row_stride * bytes_of(kType)));
}

class FloatPacket {
 public:
  // From a matrix with aligned packets. An absent one gives zeros, here and in load().
  __device__ static FloatPacket load_aligned(const Matrix& matrix, uint32_t row, uint32_t packet) {
    FloatPacket result{};
    if (matrix.data == nullptr) return result;
    const auto* vectors = reinterpret_cast<const Narrow*>(packet_address(matrix, row, packet));
    result.halves_[0] = vectors[0];
    if (matrix.dtype == DType::f32) result.halves_[1] = vectors[1];
    return result;
  }

  // Up to `count` elements of any matrix, and then zeros.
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

}  // namespace mirgemm::gpu
