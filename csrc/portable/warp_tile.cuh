// A warp's share of a product, on mma.sync. Operands are widened in registers, without loss, unless
// the tensor cores take FP8.
//
// The order of K does not matter to a product, as long as both operands agree on it. So a thread
// feeds the tensor cores whatever 8 neighbouring values it has loaded, with no shuffle and no
// repacked weight. The weights are mma's operand A, whose registers must be interleaved: widening
// does that for free, and a 16-bit x goes in as it was loaded.
#pragma once

#include "cuda/bf16x3.cuh"
#include "cuda/packet.cuh"
#include "ptx/mma.cuh"

namespace mirgemm::portable {

using gpu::Packet;

// With g = lane / 4 and t = lane % 4, a thread supplies rows g * kRun + i of w and g + 8 * j of x.
// It ends up with kRun neighbouring outputs in each of the rows 8 * j + 2 * t and 8 * j + 2 * t
// + 1.
template <DType kX, DType kW, int kRun, int kXBlocks>
struct WarpTile {
  float2 acc[kXBlocks][kRun]{};

  // The four threads of a group supply different values of K.
  __device__ void multiply(const Packet<kX> (&x)[kXBlocks], const Packet<kW> (&w)[kRun]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint2 a[kRun];
#pragma unroll
      for (int i = 0; i < kRun; ++i) a[i] = four_values(w[i], half, 0);
#pragma unroll
      for (int j = 0; j < kXBlocks; ++j) {
#pragma unroll
        for (int term = 0; term < kXTerms; ++term) {
          const uint2 b = four_values(x[j], half, term);
#pragma unroll
          for (int i = 0; i < kRun; i += 2) {
            ptx::mma<kMmaType>(acc[j][i], acc[j][i + 1], for_term(a[i], term),
                               for_term(a[i + 1], term), b);
          }
        }
      }
    }
  }

  // The same on FP8 tensor cores. These keep about 14 bits of a sum, so it must soon be promoted.
  __device__ void multiply_fp8(const Packet<kX> (&x)[kXBlocks], const Packet<kW> (&w)[kRun]) {
    static_assert(kX == DType::e4m3 && kW == DType::e4m3);
    const auto eight = [](const auto& packet) { return uint2{packet.words[0], packet.words[1]}; };
#pragma unroll
    for (int j = 0; j < kXBlocks; ++j) {
#pragma unroll
      for (int i = 0; i < kRun; i += 2) {
        ptx::mma_e4m3(acc[j][i], acc[j][i + 1], eight(w[i]), eight(w[i + 1]), eight(x[j]));
      }
    }
  }

  // The same for two float32 operands, by the method of cuda/bf16x3.cuh.
  __device__ void multiply_bf16x3(const Packet<kX> (&x)[kXBlocks], const Packet<kW> (&w)[kRun]) {
    Terms a[kRun];
    Terms b[kXBlocks];
#pragma unroll
    for (int i = 0; i < kRun; ++i) a[i] = Terms(w[i]);
#pragma unroll
    for (int j = 0; j < kXBlocks; ++j) b[j] = Terms(x[j]);
    gpu::for_each_product([&](int a_term, int b_term) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int j = 0; j < kXBlocks; ++j) {
#pragma unroll
          for (int i = 0; i < kRun; i += 2) {
            ptx::mma<kMmaType>(acc[j][i], acc[j][i + 1], a[i].fours[a_term][half],
                               a[i + 1].fours[a_term][half], b[j].fours[b_term][half]);
          }
        }
      }
    });
  }

  __device__ void promote_and_carry(WarpTile& partial) {
#pragma unroll
    for (int j = 0; j < kXBlocks; ++j) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        gpu::add_and_carry(acc[j][i].x, partial.acc[j][i].x);
        gpu::add_and_carry(acc[j][i].y, partial.acc[j][i].y);
      }
    }
  }

  // Adds `partial` times its scales, one after the other as their product alone might underflow,
  // and clears it.
  __device__ void promote(WarpTile& partial, const float2 (&x_scales)[kXBlocks],
                          const float (&w_scales)[kRun]) {
#pragma unroll
    for (int j = 0; j < kXBlocks; ++j) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        acc[j][i].x = fmaf(partial.acc[j][i].x * w_scales[i], x_scales[j].x, acc[j][i].x);
        acc[j][i].y = fmaf(partial.acc[j][i].y * w_scales[i], x_scales[j].y, acc[j][i].y);
      }
    }
    partial = {};
  }

 private:
  static constexpr DType kMmaType =
      kX == DType::bf16 || kX == DType::f32 ? DType::bf16 : DType::f16;

  struct Terms {
    Terms() = default;

    __device__ explicit Terms(const Packet<DType::f32>& packet) {
      float values[gpu::kPacketSize];
      packet.decode(values);
#pragma unroll
      for (int term = 0; term < kBf16Terms; ++term) {
        const auto take = [&](int i) { return gpu::take_term(values[i], values[i + 1], term); };
        fours[term][0] = {take(0), take(2)};
        fours[term][1] = {take(4), take(6)};
      }
    }

    uint2 fours[kBf16Terms][2];
  };

  // Beside FP8 weights, float32 goes in as the sum of two bf16 terms, which keep 16 bits of it and
  // all of its range.
  static constexpr int kXTerms = kX == DType::f32 ? 2 : 1;

  __device__ static uint32_t bf16_term(uint32_t first, uint32_t second, int term) {
    if (term == 0) return __byte_perm(first, second, 0x7632);
    const auto rest = [](uint32_t bits) {
      const float value = __uint_as_float(bits);
      const float leading = __uint_as_float(bits & 0xFFFF0000);
      return value == leading ? 0.0F : value - leading;  // an infinity leaves 0, not NaN
    };
    return ptx::pack<DType::bf16>(rest(first), rest(second));
  }

  // An infinite weight meets only the first term: the second may be 0, and would make it NaN.
  __device__ static uint2 for_term(uint2 weights, int term) {
    if (term == 0 || kW != DType::e5m2) return weights;
    const auto finite = [](uint32_t pair) {
      const __nv_bfloat162 largest = __float2bfloat162_rn(fp8_max(kW));
      return ptx::bit_cast<uint32_t>(
          __hmin2(__hmax2(ptx::bit_cast<__nv_bfloat162>(pair), __hneg2(largest)), largest));
    };
    return {finite(weights.x), finite(weights.y)};
  }

  template <DType kType>
  __device__ static uint2 four_values(const Packet<kType>& packet, int half, int term) {
    const uint32_t* words = packet.words + half * bytes_of(kType);
    if constexpr (is_fp8(kType)) {
      return ptx::widen_four<kType, kMmaType>(*words);
    } else if constexpr (kType == DType::f32) {
      return {bf16_term(words[0], words[1], term), bf16_term(words[2], words[3], term)};
    } else {
      return {words[0], words[1]};
    }
  }
};

}  // namespace mirgemm::portable
