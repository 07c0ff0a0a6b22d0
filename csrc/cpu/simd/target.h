// Chooses the instruction set for which this translation unit compiles the headers in this folder.
//
// Each header puts its code in the namespace MIRGEMM_ISA, and between MIRGEMM_TARGET_BEGIN and
// MIRGEMM_TARGET_END, after its includes. A compiler flag would also reach the inline functions
// that all translation units share, and the linker might then keep an AVX copy for everyone.
#pragma once

#ifdef MIRGEMM_CPU_AVX512
#define MIRGEMM_ISA avx512
#define MIRGEMM_FEATURES "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl"
#define MIRGEMM_REGISTER_BYTES 64
#elif defined(MIRGEMM_CPU_AVX2)
#define MIRGEMM_ISA avx2
#define MIRGEMM_FEATURES "avx2,fma,f16c"
#define MIRGEMM_REGISTER_BYTES 32
#else
#define MIRGEMM_ISA generic
#define MIRGEMM_REGISTER_BYTES 16
#endif

// Two levels, so that macros in the argument expand before it becomes a string.
#define MIRGEMM_PRAGMA_TEXT(...) _Pragma(#__VA_ARGS__)
#define MIRGEMM_PRAGMA(...) MIRGEMM_PRAGMA_TEXT(__VA_ARGS__)

#ifndef MIRGEMM_FEATURES
#define MIRGEMM_TARGET_BEGIN
#define MIRGEMM_TARGET_END
#elif defined(__clang__)
#define MIRGEMM_TARGET_BEGIN \
  MIRGEMM_PRAGMA(            \
      clang attribute push(__attribute__((target(MIRGEMM_FEATURES))), apply_to = function))
#define MIRGEMM_TARGET_END MIRGEMM_PRAGMA(clang attribute pop)
#else
#define MIRGEMM_TARGET_BEGIN \
  MIRGEMM_PRAGMA(GCC push_options) MIRGEMM_PRAGMA(GCC target(MIRGEMM_FEATURES))
#define MIRGEMM_TARGET_END MIRGEMM_PRAGMA(GCC pop_options)
#endif

// For the small functions of inner loops, whose vectors must stay in registers.
#define MIRGEMM_INLINE [[gnu::always_inline]] inline

// Unrolls a loop over an array of vectors, which can then live in registers.
#define MIRGEMM_UNROLL _Pragma("GCC unroll 16")
