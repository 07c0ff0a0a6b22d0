// Operations that move values between lanes: reductions, and the transpose.
#pragma once

#include <array>
#include <cstdint>
#include <utility>

#include "cpu/simd/target.h"
#include "cpu/simd/vector.h"

MIRGEMM_TARGET_BEGIN
namespace mirgemm::cpu::MIRGEMM_ISA {

// Lane i of the result is lane Pattern::source(i) of a and b laid end to end.
template <typename Pattern, int... kLane>
MIRGEMM_INLINE Floats shuffle_lanes(Floats a, Floats b,
                                    std::integer_sequence<int, kLane...> /*lanes*/) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::source(kLane)...);
#else
  return __builtin_shuffle(a, b, Ints{Pattern::source(kLane)...});
#endif
}

template <typename Pattern>
MIRGEMM_INLINE Floats shuffle(Floats a, Floats b) {
  return shuffle_lanes<Pattern>(a, b, std::make_integer_sequence<int, kLanes>{});
}

// Swaps neighbouring blocks of kWidth lanes.
template <int kWidth>
struct SwapBlocks {
  static constexpr int source(int lane) { return lane ^ kWidth; }
};

// Takes the even (kOdd = 0) or odd blocks of kWidth lanes, from a and b in turn.
template <int kWidth, int kOdd>
struct ZipBlocks {
  static constexpr int source(int lane) {
    return ((lane & kWidth) == 0 ? 0 : int{kLanes}) + (lane & ~kWidth) + (kOdd * kWidth);
  }
};

// Within every four lanes, interleaves the lower (kUpper = 0) or upper two of a and b.
template <int kUpper>
struct ZipQuads {
  static constexpr int source(int lane) {
    return (lane % 2 * int{kLanes}) + (lane / 4 * 4) + (2 * kUpper) + (lane % 4 / 2);
  }
};

template <int kWidth = kLanes / 2>
MIRGEMM_INLINE float sum_of_lanes(Floats values) {
  values += shuffle<SwapBlocks<kWidth>>(values, values);
  if constexpr (kWidth > 1) return sum_of_lanes<kWidth / 2>(values);
  return values[0];
}

// Keeps `kept` where `other` is NaN.
MIRGEMM_INLINE Floats larger(Floats kept, Floats other) { return other > kept ? other : kept; }

template <int kWidth = kLanes / 2>
MIRGEMM_INLINE float max_of_lanes(Floats values) {
  values = larger(values, shuffle<SwapBlocks<kWidth>>(values, values));
  if constexpr (kWidth > 1) return max_of_lanes<kWidth / 2>(values);
  return values[0];
}

using Square = std::array<Floats, kLanes>;

// Replaces each two rows that are kDistance apart by their shuffles First and Second.
template <int kDistance, typename First, typename Second>
MIRGEMM_INLINE void mix_rows(Square& rows) {
  MIRGEMM_UNROLL
  for (int row = 0; row < kLanes; ++row) {
    if ((row & kDistance) != 0) continue;
    const Floats a = rows[row];
    const Floats b = rows[row + kDistance];
    rows[row] = shuffle<First>(a, b);
    rows[row + kDistance] = shuffle<Second>(a, b);
  }
}

// Transposes every 4 x 4 block, then swaps ever larger blocks across the diagonal. In this order
// each shuffle is a single instruction.
MIRGEMM_INLINE void transpose(Square& rows) {
  mix_rows<2, ZipQuads<0>, ZipQuads<1>>(rows);
  mix_rows<1, ZipQuads<0>, ZipQuads<1>>(rows);
  if constexpr (kLanes > 4) mix_rows<4, ZipBlocks<4, 0>, ZipBlocks<4, 1>>(rows);
  if constexpr (kLanes > 8) mix_rows<8, ZipBlocks<8, 0>, ZipBlocks<8, 1>>(rows);
}

}  // namespace mirgemm::cpu::MIRGEMM_ISA
MIRGEMM_TARGET_END
