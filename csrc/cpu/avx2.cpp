// The routines for x86 processors with AVX2.
#ifdef __x86_64__
#define MIRGEMM_CPU_AVX2

#include "cpu/routines.h"
#include "cpu/simd/all.h"

namespace mirgemm::cpu {

constinit const Routines kAvx2Routines = avx2::kRoutines;

}  // namespace mirgemm::cpu

#endif
