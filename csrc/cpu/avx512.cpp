// The routines for x86 processors with AVX-512.
#ifdef __x86_64__
#define MIRGEMM_CPU_AVX512

#include "cpu/routines.h"
#include "cpu/simd/all.h"

namespace mirgemm::cpu {

constinit const Routines kAvx512Routines = avx512::kRoutines;

}  // namespace mirgemm::cpu

#endif
