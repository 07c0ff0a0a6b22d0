// Finds the processor's instruction set, and hands each call to the code compiled for it.
#include "cpu/backend.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "cpu/routines.h"

namespace mirgemm::cpu {
namespace {

#ifdef __x86_64__

// Older compilers' __builtin_cpu_supports does not know this feature.
bool has_f16c() {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}

// The features are those that simd/target.h turns on. The builtin also checks that the operating
// system saves the wide registers.
CpuIsa detect_isa() {
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
  if (!avx2) return CpuIsa::generic;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? CpuIsa::avx512 : CpuIsa::avx2;
}

const Routines& routines_for(CpuIsa isa) {
  if (isa == CpuIsa::avx512) return kAvx512Routines;
  return isa == CpuIsa::avx2 ? kAvx2Routines : kGenericRoutines;
}

#else

CpuIsa detect_isa() { return CpuIsa::generic; }

const Routines& routines_for(CpuIsa /*isa*/) { return kGenericRoutines; }

#endif

}  // namespace

CpuIsa best_isa() {
  static const CpuIsa isa = detect_isa();
  return isa;
}

void multiply(const Problem& problem, const Kernel& kernel, Runtime& runtime) {
  const Routines& routines = routines_for(kernel.isa);
  (kernel.family == Family::cpu_dot ? routines.dot_mm : routines.panel_mm)(problem, runtime);
}

void quantize(const QuantizeProblem& problem, CpuIsa isa, Runtime& runtime) {
  routines_for(isa).quantize(problem, runtime);
}

void dequantize(const DequantizeProblem& problem, CpuIsa isa, Runtime& runtime) {
  routines_for(isa).dequantize(problem, runtime);
}

}  // namespace mirgemm::cpu
