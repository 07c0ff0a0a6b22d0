// How GPU threads round finished accumulators and write them to y.
#pragma once

#include "cuda/packet.cuh"

namespace mirgemm::epilogue {

// Writes the first `count` values from element `index` on, whatever y's type and their alignment.
template <int kSize>
__device__ inline void round_and_store(const Output& y, int64_t index, const float (&values)[kSize],
                                       int count) {
  using gpu::Packet;
  switch (y.dtype) {
    case DType::bf16: Packet<DType::bf16, kSize>::encode(values).store(y.data, index, count); break;
    case DType::f16: Packet<DType::f16, kSize>::encode(values).store(y.data, index, count); break;
    default: Packet<DType::f32, kSize>::encode(values).store(y.data, index, count);
  }
}

}  // namespace mirgemm::epilogue
