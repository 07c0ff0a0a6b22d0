// Warpgroup matrix multiplication (sm_90a).
#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "ptx/warp.cuh"
#include "ptx/wgmma_operands.cuh"

namespace mirgemm::ptx {

// Names a tile with swizzled rows of 128, 64 or 32 bytes. Only the descriptor's low word depends on
// the address, so stepping through a tile costs one 32-bit add.
class TileDescriptor {
 public:
  // `tile` is aligned to 8 rows.
  __device__ explicit TileDescriptor(const void* tile, uint32_t row_bytes = 128)
      : low_((static_cast<uint32_t>(__cvta_generic_to_shared(tile)) & 0x3FFFF) >> 4),
        high_(swizzle_mode(row_bytes) << 30 | 8 * row_bytes >> 4) {}

  // `bytes` is a multiple of 16.
  __device__ TileDescriptor moved(int bytes, uint32_t times = 1) const {
    TileDescriptor result = *this;
    result.low_ += times * (bytes >> 4);
    return result;
  }

  // For a whole warp. ptxas then keeps it in a uniform register, and does not derive it from the
  // address again before each K step's first wgmma.
  __device__ TileDescriptor pinned() const {
    TileDescriptor result = *this;
    result.low_ = uniform(low_);
    return result;
  }

  __device__ TileDescriptor settled() const {
    TileDescriptor result = *this;
    result.low_ = ptx::settled(low_);
    return result;
  }

  // For a transposed operand, whose tile has a row for each value of K. That row goes on in the
  // next panel, `bytes` later.
  __device__ TileDescriptor in_panels(int bytes) const { return moved(bytes << 16); }

  __device__ uint64_t bits() const { return uint64_t{high_} << 32 | low_; }

 private:
  __device__ static constexpr uint32_t swizzle_mode(uint32_t row_bytes) {
    return row_bytes == 128 ? 1 : row_bytes == 64 ? 2 : 3;
  }

  uint32_t low_;
  uint32_t high_;
};

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the last kPending committed groups.
template <int kPending>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// An accumulator that a wait has just covered. The empty statement keeps the compiler from reading
// it sooner.
__device__ inline float once_done(float& value) {
  asm volatile("" : "+f"(value));
  return value;
}

// Waits for them all.
template <int kCount>
__device__ inline void wgmma_wait(float (&acc)[kCount]) {
  wgmma_wait<0>();
#pragma unroll
  for (float& value : acc) once_done(value);
}

// One wgmma takes 64 rows of a, and this much of each row of both operands.
inline constexpr int kWgmmaRows = 64;
inline constexpr int kWgmmaRowBytes = 32;

// Hopper has every multiple of 8 columns up to 256, but not all are spelled out here.
__device__ constexpr bool has_wgmma(int cols) {
#define MIRGEMM_IS_WIDTH(n, ...) cols == n ||
  return MIRGEMM_FOR_EACH_WIDTH(MIRGEMM_IS_WIDTH) false;
#undef MIRGEMM_IS_WIDTH
}

template <DType kType>
inline constexpr char kWgmmaType[] = {name_of(kType)[0], name_of(kType)[1], name_of(kType)[2],
                                      name_of(kType)[3], '\0'};
template <>
inline constexpr char kWgmmaType<DType::f16>[] = "f16";
template <>
inline constexpr char kWgmmaType<DType::f32>[] = "tf32";

// Which operands lie transposed in shared memory. Only 16-bit ones can.
struct Transposed {
  bool a = false;
  bool b = false;
};

template <int kElementBytes, bool kA, bool kB>
inline constexpr char kWgmmaFlags[] = " ";
template <bool kA, bool kB>
inline constexpr char kWgmmaFlags<2, kA, kB>[] = {',', '0' + kA, ',', '0' + kB, '\0'};

// d = a * b^T, plus d if `accumulate`, for 64 rows of a and kN of b. float32 is read as TF32. For
// each 8 columns a thread holds four accumulators: two neighbours in row lane / 4 of its warp's 16,
// and the two 8 rows below.
template <int kN, DType kA, DType kB, Transposed kTransposed = Transposed{}>
__device__ inline void wgmma(float (&d)[kN / 2], TileDescriptor a, TileDescriptor b,
                             bool accumulate) {
  static_assert(has_wgmma(kN) && (kA == kB || (is_fp8(kA) && is_fp8(kB))));
  static_assert(bytes_of(kA) == 2 || (!kTransposed.a && !kTransposed.b));
#define MIRGEMM_WGMMA(n, a_slot, b_slot, add_slot, k, a_type, b_type, flags, ...)                \
  if constexpr (kN == n)                                                                         \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, " add_slot                                  \
                 ", 0;\n"                                                                        \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k" k ".f32." a_type "." b_type          \
                 " {" MIRGEMM_SLOTS_##n "}, " a_slot ", " b_slot ", add, 1, 1" flags "; }"       \
                 : MIRGEMM_ACCUMULATORS_##n                                                      \
                 : "l"(a.bits()), "l"(b.bits()), "r"(uint32_t{accumulate}),                      \
                   "n"(kWgmmaRowBytes / bytes_of(kA)), "C"(kWgmmaType<kA>), "C"(kWgmmaType<kB>), \
                   "C"(kWgmmaFlags<bytes_of(kA), kTransposed.a, kTransposed.b>));
  MIRGEMM_FOR_EACH_WIDTH(MIRGEMM_WGMMA)
#undef MIRGEMM_WGMMA
}

// A thread's share of 32 bytes of each of a's 64 rows. Its words are number lane % 4 of row
// lane / 4 of its warp's 16; then 8 rows below, 16 bytes to the right, and both.
struct Fragment {
  uint32_t words[4];
};

template <int kElementBytes>
inline constexpr char kFragmentFlags[] = " ";
template <>
inline constexpr char kFragmentFlags<2>[] = ", 0";

// The same for 8-bit or 16-bit operands, with a in registers. It must stay there until the wgmma
// has ended.
template <int kN, DType kType>
__device__ inline void wgmma(float (&d)[kN / 2], const Fragment& a, TileDescriptor b,
                             bool accumulate) {
  static_assert(has_wgmma(kN) && bytes_of(kType) <= 2);
#define MIRGEMM_WGMMA(n, a0, a1, a2, a3, b_slot, add_slot, k, type, flags)                        \
  if constexpr (kN == n)                                                                          \
    asm volatile(                                                                                 \
        "{ .reg .pred add; setp.ne.b32 add, " add_slot                                            \
        ", 0;\n"                                                                                  \
        "wgmma.mma_async.sync.aligned.m64n" #n "k" k ".f32." type "." type " {" MIRGEMM_SLOTS_##n \
        "}, {" a0 ", " a1 ", " a2 ", " a3 "}, " b_slot ", add, 1, 1" flags "; }"                  \
        : MIRGEMM_ACCUMULATORS_##n                                                                \
        : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "l"(b.bits()),      \
          "r"(uint32_t{accumulate}), "n"(kWgmmaRowBytes / bytes_of(kType)),                       \
          "C"(kWgmmaType<kType>), "C"(kFragmentFlags<bytes_of(kType)>));
  MIRGEMM_FOR_EACH_WIDTH(MIRGEMM_WGMMA)
#undef MIRGEMM_WGMMA
}

}  // namespace mirgemm::ptx
