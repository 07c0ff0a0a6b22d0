// FP8 weights on their way from a stage to the registers of a 16-bit wgmma.
#pragma once

#include "ptx/convert.cuh"
#include "ptx/load.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/part.cuh"

namespace mirgemm::sm90 {

// wgmma wants two bytes out of every eight of a row from each thread. A wider load would bring the
// neighbours' bytes, which only a repacked w or a permuted x could put to use. So each load takes
// one pair, and the swizzle spreads a warp's eight rows over the banks.
template <typename Producer>
class WeightReader {
  using Shape = typename Producer::Shape;

 public:
  // A ptx::Fragment that is still FP8. Were the pairs 16 bits wide, the compiler would pack them
  // anew in each K step.
  struct Raw {
    uint32_t pairs[4];
  };

  __device__ WeightReader(const typename Producer::Buffers& stages, uint32_t warp)
      : stages_(stages) {
    const uint32_t row = warp * kWarpRows + ptx::lane_index() / 4;
    first_pair_ = swizzled_offset<Shape::kK>(row, ptx::lane_index() % 4 * sizeof(uint16_t));
  }

  // A fragment covers one 16-byte chunk of each row.
  __device__ Raw fetch(uint32_t stage, int chunk) const {
    const uint8_t* first = stages_[stage].w + (first_pair_ ^ (chunk * kVectorBytes));
    Raw raw;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int offset = i % 2 * kAtomRows * Shape::kK + i / 2 * (kVectorBytes / 2);
      raw.pairs[i] = ptx::load_shared_pair(first + offset);
    }
    return raw;
  }

  // Exact, unless kScales has it multiply the thread's two rows by `scales`.
  template <bool kScales>
  __device__ static ptx::Fragment convert(const Raw& raw, float2 scales) {
    ptx::Fragment fragment;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kScales) {
        const float2 pair =
            ptx::unpack<DType::f16>(ptx::widen<Shape::kWType, DType::f16>(raw.pairs[i], 0));
        const float scale = i % 2 == 0 ? scales.x : scales.y;
        fragment.words[i] = ptx::pack<Shape::kXType>(pair.x * scale, pair.y * scale);
      } else {
        fragment.words[i] = ptx::widen<Shape::kWType, Shape::kXType>(raw.pairs[i], 0);
      }
    }
    return fragment;
  }

 private:
  const typename Producer::Buffers& stages_;
  uint32_t first_pair_;  // this thread's, in chunk 0
};

}  // namespace mirgemm::sm90
