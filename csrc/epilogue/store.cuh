// How GPU threads round finished accumulators and write them to y.
#pragma once

#include "cuda/packet.cuh"

namespace mirgemm::epilogue {

// Writes the first `count` values from element `index` on, whatever y's type and their alignment.
template <int kSize>
__device__ inline void round_and_store(const Output& y, int64_t index, const float (&values)[kSize],
                                       int count) {
  using gpu::Packet;
  if (y.dtype == DType::f32) {
    return Packet<DType::f32, kSize>::encode(values).store(y.data, index, count);
  }
  // The 16-bit types share one store, which is most of the code.
  using Halves = Packet<DType::f16, kSize>;
  const Halves halves = y.dtype == DType::f16
                            ? Halves::encode(values)
                            : ptx::bit_cast<Halves>(Packet<DType::bf16, kSize>::encode(values));
  halves.store(y.data, index, count);
}

}  // namespace mirgemm::epilogue
