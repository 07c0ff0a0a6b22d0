// A column-major FP8 w on its way from a stage to the registers of a 16-bit wgmma. The backward
// pass of a frozen layer multiplies by such a w.
#pragma once

#include "ptx/convert.cuh"
#include "ptx/stmatrix.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/part.cuh"

namespace mirgemm::sm90 {

// The tile has a row for each value of K, of which each warp takes 16 bytes. ldmatrix transposes
// them, but only in pairs. So a thread gets rows 2g and 2g + 1 of the warp's w, and passes them to
// wgmma as rows g and g + 8. OutputFragment knows of that order.
template <typename Producer>
class TransposedWeightReader {
  using Shape = typename Producer::Shape;
  static_assert(Shape::kN == panel_width(Shape::kWType));

 public:
  // Each word is the two rows at one value of K, and then at the next.
  struct Raw {
    uint32_t words[2];
  };

  __device__ TransposedWeightReader(const typename Producer::Buffers& stages, uint32_t warp)
      : stages_(stages),
        first_row_(swizzled_offset(ptx::lane_index() % Shape::kWgmmaK, warp * kWarpRows)) {}

  // For a step's i-th wgmma.
  __device__ Raw fetch(uint32_t stage, int i) const {
    Raw raw;
    ptx::ldmatrix_x2_transposed(raw.words,
                                stages_[stage].w + first_row_ + i * Shape::kWgmmaK * kSwizzleBytes);
    return raw;
  }

  // `scales` are those of the thread's four values of K.
  template <bool kScales>
    requires kScales
  __device__ static ptx::Fragment convert(const Raw& raw, float4 scales) {
    ptx::Fragment fragment;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint2 pairs = ptx::widen_four<Shape::kWType, DType::f16>(raw.words[half]);
      const float2 even = ptx::unpack<DType::f16>(pairs.x);
      const float2 odd = ptx::unpack<DType::f16>(pairs.y);
      const float2 scale = half == 0 ? float2{scales.x, scales.y} : float2{scales.z, scales.w};
      fragment.words[2 * half] = ptx::pack<Shape::kXType>(even.x * scale.x, odd.x * scale.y);
      fragment.words[2 * half + 1] = ptx::pack<Shape::kXType>(even.y * scale.x, odd.y * scale.y);
    }
    return fragment;
  }

 private:
  const typename Producer::Buffers& stages_;
  uint32_t first_row_;  // whose address this lane gives, for the first wgmma
};

}  // namespace mirgemm::sm90
