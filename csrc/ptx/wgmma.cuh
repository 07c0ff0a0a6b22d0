// Warpgroup matrix multiplication on FP8 operands in shared memory (sm_90a).
#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace mirgemm::ptx {

// Names a K-major tile with 128-byte swizzled rows. Only the descriptor's low word depends on the
// address, so stepping through a tile costs one 32-bit add.
class TileDescriptor {
 public:
  // `tile` is aligned to 1024 bytes.
  __device__ explicit TileDescriptor(const void* tile)
      : low_((static_cast<uint32_t>(__cvta_generic_to_shared(tile)) & 0x3FFFF) >> 4) {}

  // `bytes` is a multiple of 16.
  __device__ TileDescriptor moved(int bytes) const {
    TileDescriptor result = *this;
    result.low_ += bytes >> 4;
    return result;
  }

  __device__ uint64_t bits() const {
    constexpr uint64_t kAtomPitch = uint64_t{1024 >> 4} << 32;
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
    return kSwizzle128 | kAtomPitch | low_;
  }

 private:
  uint32_t low_;
};

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for every committed wgmma. The empty statements keep the compiler from reading `sums`
// above the wait.
template <int kCount>
__device__ inline void wgmma_wait(float (&sums)[kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum));
}

template <DType kA, DType kB>
inline constexpr char kWgmmaTypes[] = {
    'e', kA == DType::e4m3 ? '4' : '5', 'm', kA == DType::e4m3 ? '3' : '2', '.',
    'e', kB == DType::e4m3 ? '4' : '5', 'm', kB == DType::e4m3 ? '3' : '2', '\0'};

// An asm statement must spell out its operands, so these build the lists 16 columns at a time.
// Operands 0 to 2 are read only; they are outputs so that their numbers do not depend on N.
// clang-format off
#define MIRGEMM_EIGHT(i) \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
  "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define MIRGEMM_SUMS_16 MIRGEMM_EIGHT(0)
#define MIRGEMM_SUMS_32 MIRGEMM_SUMS_16, MIRGEMM_EIGHT(8)
#define MIRGEMM_SUMS_48 MIRGEMM_SUMS_32, MIRGEMM_EIGHT(16)
#define MIRGEMM_SUMS_64 MIRGEMM_SUMS_48, MIRGEMM_EIGHT(24)
#define MIRGEMM_SUMS_80 MIRGEMM_SUMS_64, MIRGEMM_EIGHT(32)
#define MIRGEMM_SUMS_96 MIRGEMM_SUMS_80, MIRGEMM_EIGHT(40)
#define MIRGEMM_SUMS_112 MIRGEMM_SUMS_96, MIRGEMM_EIGHT(48)
#define MIRGEMM_SUMS_128 MIRGEMM_SUMS_112, MIRGEMM_EIGHT(56)
#define MIRGEMM_SUMS_144 MIRGEMM_SUMS_128, MIRGEMM_EIGHT(64)
#define MIRGEMM_SUMS_160 MIRGEMM_SUMS_144, MIRGEMM_EIGHT(72)
#define MIRGEMM_SUMS_176 MIRGEMM_SUMS_160, MIRGEMM_EIGHT(80)
#define MIRGEMM_SUMS_192 MIRGEMM_SUMS_176, MIRGEMM_EIGHT(88)
#define MIRGEMM_SLOTS_16 "%3, %4, %5, %6, %7, %8, %9, %10"
#define MIRGEMM_SLOTS_32 MIRGEMM_SLOTS_16 ", %11, %12, %13, %14, %15, %16, %17, %18"
#define MIRGEMM_SLOTS_48 MIRGEMM_SLOTS_32 ", %19, %20, %21, %22, %23, %24, %25, %26"
#define MIRGEMM_SLOTS_64 MIRGEMM_SLOTS_48 ", %27, %28, %29, %30, %31, %32, %33, %34"
#define MIRGEMM_SLOTS_80 MIRGEMM_SLOTS_64 ", %35, %36, %37, %38, %39, %40, %41, %42"
#define MIRGEMM_SLOTS_96 MIRGEMM_SLOTS_80 ", %43, %44, %45, %46, %47, %48, %49, %50"
#define MIRGEMM_SLOTS_112 MIRGEMM_SLOTS_96 ", %51, %52, %53, %54, %55, %56, %57, %58"
#define MIRGEMM_SLOTS_128 MIRGEMM_SLOTS_112 ", %59, %60, %61, %62, %63, %64, %65, %66"
#define MIRGEMM_SLOTS_144 MIRGEMM_SLOTS_128 ", %67, %68, %69, %70, %71, %72, %73, %74"
#define MIRGEMM_SLOTS_160 MIRGEMM_SLOTS_144 ", %75, %76, %77, %78, %79, %80, %81, %82"
#define MIRGEMM_SLOTS_176 MIRGEMM_SLOTS_160 ", %83, %84, %85, %86, %87, %88, %89, %90"
#define MIRGEMM_SLOTS_192 MIRGEMM_SLOTS_176 ", %91, %92, %93, %94, %95, %96, %97, %98"
#define MIRGEMM_WGMMA(n, types_slot)                                                  \
  if constexpr (kN == n)                                                              \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %2, 0;\n"                        \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k32.f32." types_slot         \
                 " {" MIRGEMM_SLOTS_##n "}, %0, %1, add, 1, 1; }"                     \
                 : "+l"(a_bits), "+l"(b_bits), "+r"(add), MIRGEMM_SUMS_##n            \
                 : "C"(kWgmmaTypes<kA, kB>))
// clang-format on

// d = a[64 x 32] * b[kN x 32]^T, plus d if `accumulate`. For each 8 columns a thread holds four
// sums: two neighbours in row lane / 4 of its warp's 16, and the two 8 rows below.
template <int kN, DType kA, DType kB>
__device__ inline void wgmma(float (&d)[kN / 2], TileDescriptor a, TileDescriptor b,
                             bool accumulate) {
  static_assert(kN % 16 == 0 && kN >= 64 && kN <= 192);
  uint64_t a_bits = a.bits();
  uint64_t b_bits = b.bits();
  uint32_t add = accumulate;
  MIRGEMM_WGMMA(64, "%35");
  MIRGEMM_WGMMA(80, "%43");
  MIRGEMM_WGMMA(96, "%51");
  MIRGEMM_WGMMA(112, "%59");
  MIRGEMM_WGMMA(128, "%67");
  MIRGEMM_WGMMA(144, "%75");
  MIRGEMM_WGMMA(160, "%83");
  MIRGEMM_WGMMA(176, "%91");
  MIRGEMM_WGMMA(192, "%99");
}

}  // namespace mirgemm::ptx
