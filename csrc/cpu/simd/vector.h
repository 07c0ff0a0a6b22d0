// Types that fill one register. They are GCC and Clang's vector extensions, so C++'s operators work
// lane by lane, and `mask ? a : b` selects.
#pragma once

#include <cstdint>
#include <cstring>

#include "cpu/simd/target.h"

MIRGEMM_TARGET_BEGIN
namespace mirgemm::cpu::MIRGEMM_ISA {

inline constexpr int kRegisterBytes = MIRGEMM_REGISTER_BYTES;
inline constexpr int kRegisters = kRegisterBytes == 64 ? 32 : 16;

using Floats = float __attribute__((vector_size(kRegisterBytes)));
using Ints = int32_t __attribute__((vector_size(kRegisterBytes)));
using Words = uint32_t __attribute__((vector_size(kRegisterBytes)));
using Shorts = uint16_t __attribute__((vector_size(kRegisterBytes)));

inline constexpr int64_t kLanes = kRegisterBytes / sizeof(float);

// Loops advance by a step: the elements that fill one register as 16-bit values, and two as floats.
inline constexpr int64_t kStep = 2 * kLanes;

struct Step {
  Floats low;
  Floats high;
};

// std::bit_cast is compiled for the default target, where wide vectors are passed differently.
template <typename To, typename From>
MIRGEMM_INLINE To as(From from) {
  return __builtin_bit_cast(To, from);
}

// Loads and stores need no alignment.
template <typename Vector>
MIRGEMM_INLINE Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <typename Vector>
MIRGEMM_INLINE void store(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

MIRGEMM_INLINE Step load_step(const float* from) {
  return {.low = load<Floats>(from), .high = load<Floats>(from + kLanes)};
}

MIRGEMM_INLINE void store_step(float* to, const Step& step) {
  store(to, step.low);
  store(to + kLanes, step.high);
}

// Subtracting zero changes nothing, not even -0, so only the broadcast is left of it.
MIRGEMM_INLINE Floats splat(float value) { return value - Floats{}; }

MIRGEMM_INLINE Step times(const Step& step, float factor) {
  return {.low = step.low * factor, .high = step.high * factor};
}

}  // namespace mirgemm::cpu::MIRGEMM_ISA
MIRGEMM_TARGET_END
