// A counter that the blocks of one launch share. It lies in uninitialised memory, and needs no
// kernel to clear it first, which would cost a call over a microsecond.
//
// While it is in use it carries a 96-bit random mark. A thread that finds no mark replaces whatever
// is there by the mark and a count of 0, in one 128-bit compare-and-swap, so that only one such
// thread succeeds. The thread that counts last erases the mark. No memory that the allocator hands
// out therefore holds the mark, but by the chance of 2^-96.
#pragma once

#include <cstdint>

namespace mirgemm::gpu {

class alignas(16) Counter {
 public:
#ifdef __CUDACC__
  // Each thread calls this before its first increment, and only if it will make one. For sm_90.
  __device__ void open() {
    const Bits seen = load();
    if (seen.is_marked()) return;
    asm volatile(
        "{ .reg .b128 seen, fresh; mov.b128 seen, {%1, %2}; mov.b128 fresh, {%3, %4};\n"
        "atom.relaxed.gpu.global.cas.b128 seen, [%0], seen, fresh; }" ::"l"(this),
        "l"(seen.low), "l"(seen.high), "l"(kLowMark), "l"(kHighMark)
        : "memory");
  }

  // Needs no open().
  __device__ uint32_t count() const {
    const Bits seen = load();
    return seen.is_marked() ? static_cast<uint32_t>(seen.low) : 0;
  }

  // Returns the count before.
  __device__ uint32_t increment() {
    uint32_t before;
    asm volatile("atom.relaxed.gpu.global.add.u32 %0, [%1], 1;"
                 : "=r"(before)
                 : "l"(this)
                 : "memory");
    return before;
  }

  // For the one thread that knows that no other will use the counter again.
  __device__ void close() {
    asm volatile(
        "{ .reg .b128 zero; mov.b128 zero, {%1, %1}; st.relaxed.gpu.global.b128 [%0], zero; }" ::
            "l"(this),
        "l"(uint64_t{0})
        : "memory");
  }
#endif

 private:
  static constexpr uint64_t kLowMark = 0x6B1D93E500000000;  // the count is the lower half
  static constexpr uint64_t kHighMark = 0xC47A2F80D95E16B3;

  struct Bits {
    uint64_t low;
    uint64_t high;

#ifdef __CUDACC__
    __device__ bool is_marked() const { return high == kHighMark && low >> 32 == kLowMark >> 32; }
#endif
  };

#ifdef __CUDACC__
  __device__ Bits load() const {
    Bits bits;
    asm volatile("{ .reg .b128 all; ld.relaxed.gpu.global.b128 all, [%2]; mov.b128 {%0, %1}, all; }"
                 : "=l"(bits.low), "=l"(bits.high)
                 : "l"(this)
                 : "memory");
    return bits;
  }
#endif

  [[maybe_unused]] Bits bits_;
};

}  // namespace mirgemm::gpu
