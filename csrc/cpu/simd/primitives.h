// The few operations that are written for each instruction set, because compilers do not find the
// right instructions from portable code. primitives_generic.h says what each one does.
#pragma once

#ifdef MIRGEMM_CPU_AVX512
#include "cpu/simd/primitives_avx512.h"  // IWYU pragma: export
#elif defined(MIRGEMM_CPU_AVX2)
#include "cpu/simd/primitives_avx2.h"  // IWYU pragma: export
#else
#include "cpu/simd/primitives_generic.h"  // IWYU pragma: export
#endif
