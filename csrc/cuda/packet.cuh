// Runs of neighbouring elements in registers, moved as vectors where alignment allows.
#pragma once

#include <cstdint>

#include "core/operand.h"
#include "core/quantization.h"
#include "ptx/convert.cuh"

namespace mirgemm::gpu {

inline constexpr int kPacketSize = 8;

// Raw bits of kSize elements.
template <DType kType, int kSize = kPacketSize>
struct alignas(kSize* bytes_of(kType) < kVectorBytes ? kSize * bytes_of(kType) : kVectorBytes)
    Packet {
  static constexpr int kElementsPerWord = 4 / bytes_of(kType);

  uint32_t words[kSize / kElementsPerWord];

  // Takes `count` elements that lie `stride` apart, and pads them with zeros.
  __device__ static Packet gather(const void* first, int64_t stride, int count) {
    Packet packet{};
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const uint32_t bits = i < count ? load_bits(first, kType, i * stride) : 0;
      packet.words[i / kElementsPerWord] |= bits << (i % kElementsPerWord * 8 * bytes_of(kType));
    }
    return packet;
  }

  // From an aligned address. With kLastUse, the lines are the first that the caches will evict.
  template <bool kLastUse>
  __device__ static Packet load_whole(const void* first) {
    if constexpr (!kLastUse) {
      return *static_cast<const Packet*>(first);
    } else {
      using Vector = std::conditional_t<is_fp8(kType), uint2, uint4>;
      Packet packet;
#pragma unroll
      for (int i = 0; i < sizeof packet / sizeof(Vector); ++i) {
        reinterpret_cast<Vector*>(&packet)[i] = __ldcs(static_cast<const Vector*>(first) + i);
      }
      return packet;
    }
  }

  __device__ static Packet load(const Matrix& matrix, int64_t row, int64_t col, int count) {
    const auto* first = static_cast<const uint8_t*>(matrix.data) +
                        (row * matrix.row_stride + col * matrix.col_stride) * bytes_of(kType);
    if (count >= kSize && matrix.col_stride == 1 && is_aligned(first, alignof(Packet))) {
      return load_whole</*kLastUse=*/false>(first);
    }
    return gather(first, matrix.col_stride, count);
  }

  // Writes the first `count` elements, from element `index` of `data` on.
  __device__ void store(void* data, int64_t index, int count) const {
    using Element =
        std::conditional_t<kElementsPerWord == 1, uint32_t,
                           std::conditional_t<kElementsPerWord == 2, uint16_t, uint8_t>>;
    Element* first = static_cast<Element*>(data) + index;
    if (count >= kSize && is_aligned(first, alignof(Packet))) {
      *reinterpret_cast<Packet*>(first) = *this;
      return;
    }
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const uint32_t bits =
          words[i / kElementsPerWord] >> (i % kElementsPerWord * 8 * sizeof *first);
      if (i < count) first[i] = static_cast<Element>(bits);
    }
  }

  __device__ static Packet encode(const float (&values)[kSize]) {
    const auto pair = [&](int i) {
      if constexpr (kType != DType::f32) return ptx::pack<kType>(values[2 * i], values[2 * i + 1]);
    };
    Packet packet;
#pragma unroll
    for (int i = 0; i < kSize / kElementsPerWord; ++i) {
      if constexpr (kElementsPerWord == 1) {
        packet.words[i] = __float_as_uint(values[i]);
      } else if constexpr (kElementsPerWord == 2) {
        packet.words[i] = pair(i);
      } else {
        packet.words[i] = ptx::join(pair(2 * i), pair(2 * i + 1));
      }
    }
    return packet;
  }

  __device__ void decode(float (&values)[kSize]) const {
#pragma unroll
    for (int i = 0; i < kSize / 2; ++i) {
      float2 pair;
      if constexpr (kElementsPerWord == 1) {
        pair = {__uint_as_float(words[2 * i]), __uint_as_float(words[2 * i + 1])};
      } else if constexpr (kElementsPerWord == 2) {
        pair = ptx::unpack<kType>(words[i]);
      } else {
        pair = ptx::unpack<DType::f16>(ptx::widen<kType, DType::f16>(words[i / 2], i % 2));
      }
      values[2 * i] = pair.x;
      values[2 * i + 1] = pair.y;
    }
  }

  // The largest finite magnitude.
  __device__ float amax() const { return infinities_to_nan().largest_magnitude(); }

  // Times the inverse of a scale, and rounded to FP8, by quantize's rule.
  template <DType kQ>
  __device__ Packet<kQ, kSize> quantized(float inverse_scale) const {
    return infinities_to_nan().template scaled<kQ>(inverse_scale);
  }

  // A packet that is used several times takes this step once, and then those below.
  __device__ Packet infinities_to_nan() const {
    using Pair = std::conditional_t<kType == DType::bf16, __nv_bfloat162, __half2>;
    Packet result = *this;
#pragma unroll
    for (uint32_t& word : result.words) {
      if constexpr (kType == DType::f32) {
        word = __float_as_uint(infinity_to_nan(__uint_as_float(word)));
      } else {
        const auto pair = ptx::bit_cast<Pair>(word);
        word = ptx::bit_cast<uint32_t>(__hfma2(pair, Pair{}, pair));
      }
    }
    return result;
  }

  // Of all that is not NaN. Pairs of 16 bits need no decoding.
  __device__ float largest_magnitude() const {
    const uint32_t largest = largest_word(/*so_far=*/0);
    if constexpr (kType == DType::f32) {
      return __uint_as_float(largest);
    } else {
      const float2 halves = ptx::unpack<kType>(largest);
      return fmaxf(fabsf(halves.x), fabsf(halves.y));
    }
  }

  // For each element of a word, the largest of its kind in all words. It is NaN only if they all
  // are.
  __device__ uint32_t largest_word() const { return largest_word(words[0], 1); }

  // Each element takes the other's magnitude, with any sign, if that is larger and is not NaN.
  __device__ void grow_to(const Packet& other) {
#pragma unroll
    for (int i = 0; i < kSize / kElementsPerWord; ++i) {
      words[i] = larger_magnitudes(words[i], other.words[i]);
    }
  }

  template <DType kQ>
  __device__ Packet<kQ, kSize> scaled(float factor) const {
    float values[kSize];
    decode(values);
#pragma unroll
    for (float& value : values) value *= factor;
    return Packet<kQ, kSize>::encode(values);
  }

  // What grow_to does to one word.
  __device__ static uint32_t larger_magnitudes(uint32_t so_far, uint32_t word) {
    if constexpr (kType == DType::f32) {
      return __float_as_uint(fmaxf(fabsf(__uint_as_float(so_far)), fabsf(__uint_as_float(word))));
    } else {
      return ptx::larger_magnitudes<kType>(so_far, word);
    }
  }

 private:
  __device__ uint32_t largest_word(uint32_t so_far, int first = 0) const {
#pragma unroll
    for (int i = first; i < kSize / kElementsPerWord; ++i)
      so_far = larger_magnitudes(so_far, words[i]);
    return so_far;
  }
};

}  // namespace mirgemm::gpu
