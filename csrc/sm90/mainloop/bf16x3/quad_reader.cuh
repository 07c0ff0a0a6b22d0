// float32 values on their way from a stage to registers, in quads: four neighbours along K.
#pragma once

#include "sm90/part.cuh"

namespace mirgemm::sm90 {

inline constexpr int kQuadSize = 4;
inline constexpr int kSlices = 2;  // of a K step: one for each wgmma, of four quads

// The order of K does not matter to a product, as long as both operands agree on it. So the four
// values of a row that a thread gives to one wgmma can be neighbours, which it loads at once. This
// is where they start, for each of the four threads that share a row. The order spreads the loads
// of two rows over all banks, and those from a transposed tile over half of them.
__device__ constexpr uint32_t quad_start(uint32_t member, uint32_t slice) {
  return ((member * 2) ^ (member / 2) ^ slice) * kQuadSize;
}

struct QuadPlace {
  uint32_t row;
  uint32_t k;
};

// A thread's view of one operand's tiles, from a row and a value of K of its own.
template <typename Producer>
class QuadReader {
  using Shape = typename Producer::Shape;

 public:
  __device__ QuadReader(const uint8_t* first_tile, bool is_transposed, uint32_t row, uint32_t k)
      : first_tile_(first_tile),
        own_offset_(ptx::pinned(offset(is_transposed, row, k))),
        is_transposed_(is_transposed) {}

  // Reads the quads at place(i), a constant QuadPlace that is XORed with the thread's own. The
  // swizzle is an XOR too, so an address then takes at most one instruction. Offsets beyond an atom
  // are added instead, so the two places must not share a bit of value 8 or more.
  template <int kCount, typename Place>
  __device__ void read(float4 (&quads)[kCount], uint32_t stage, Place place) const {
    const uint32_t own = stage * sizeof(typename Producer::Stage) + own_offset_;
    const auto at = [&](uint32_t offset) {
      return first_tile_ + (own ^ (offset % kAtomBytes)) + offset / kAtomBytes * kAtomBytes;
    };
    if (is_transposed_) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const auto value = [&](int j) {
          return *reinterpret_cast<const float*>(at(offset(true, place(i).row, place(i).k + j)));
        };
        quads[i] = {value(0), value(1), value(2), value(3)};
      }
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        quads[i] = *reinterpret_cast<const float4*>(at(offset(false, place(i).row, place(i).k)));
      }
    }
  }

 private:
  __device__ static uint32_t offset(bool is_transposed, uint32_t row, uint32_t k) {
    constexpr uint32_t kWidth = panel_width(DType::f32);
    if (!is_transposed) return swizzled_offset(row, k * sizeof(float));
    return swizzled_offset(row / kWidth * Shape::kK + k, row % kWidth * sizeof(float));
  }

  const uint8_t* first_tile_;
  uint32_t own_offset_;
  bool is_transposed_;
};

}  // namespace mirgemm::sm90
