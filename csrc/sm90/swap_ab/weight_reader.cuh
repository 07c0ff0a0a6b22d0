// FP8 weights on their way from a stage to the registers of a 16-bit wgmma.
#pragma once

#include "ptx/convert.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/block.cuh"

namespace mirgemm::sm90::swap_ab {

// A ptx::Fragment that is still FP8.
struct RawFragment {
  uint16_t pairs[4];
};

// wgmma wants two bytes out of every eight of a row from each thread. A wider load would bring the
// neighbours' bytes, which only a repacked w or a permuted x could put to use. So each load takes
// one pair, and the swizzle spreads a warp's eight rows over the banks.
template <typename C>
class WeightReader {
 public:
  __device__ WeightReader(SharedMemory<C>& shared, uint32_t warp) : shared_(shared) {
    const uint32_t row = warp * C::kWarpRows + ptx::lane_index() / 4;
    first_pair_ = swizzled_offset<C::kTileK>(row, ptx::lane_index() % 4 * sizeof(uint16_t));
  }

  // A fragment covers one 16-byte chunk of each row.
  __device__ RawFragment fetch(uint32_t slot, int chunk) const {
    const uint8_t* first = shared_.stages[slot].w + (first_pair_ ^ (chunk * kVectorBytes));
    RawFragment raw{};
#pragma unroll
    for (int i = 0; i < 4; i += kPairStep) {
      const int offset = i % 2 * kAtomRows * C::kTileK + i / 2 * (kVectorBytes / 2);
      raw.pairs[i] = *reinterpret_cast<const uint16_t*>(first + offset);
    }
    return raw;
  }

  // Exact, unless the kernel is one that applies `scales` here, to a thread's two rows.
  __device__ static ptx::Fragment convert(const RawFragment& raw, float2 scales) {
    ptx::Fragment fragment{};
#pragma unroll
    for (int i = 0; i < 4; i += kPairStep) {
      if constexpr (C::kScalesOperand) {
        const float2 pair =
            ptx::unpack<DType::f16>(ptx::widen<C::kWType, DType::f16>(raw.pairs[i], 0));
        const float scale = i % 2 == 0 ? scales.x : scales.y;
        fragment.pairs[i] = ptx::pack<C::kXType>(pair.x * scale, pair.y * scale);
      } else {
        fragment.pairs[i] = ptx::widen<C::kWType, C::kXType>(raw.pairs[i], 0);
      }
    }
    return fragment;
  }

 private:
  // The odd pairs are the lower 8 rows, which stay zero where a warp has only 8.
  static constexpr int kPairStep = kWarpRows / C::kWarpRows;

  SharedMemory<C>& shared_;
  uint32_t first_pair_;  // this thread's, in chunk 0
};

}  // namespace mirgemm::sm90::swap_ab
