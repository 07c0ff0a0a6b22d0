// What each instruction set provides. The code is written once, in simd/, and compiled by
// generic.cpp, avx2.cpp and avx512.cpp.
#pragma once

#include "core/problem.h"
#include "core/quantization.h"
#include "core/runtime.h"

namespace mirgemm::cpu {

struct Routines {
  void (*dot_mm)(const Problem&, Runtime&);
  void (*panel_mm)(const Problem&, Runtime&);
  void (*quantize)(const QuantizeProblem&, Runtime&);
  void (*dequantize)(const DequantizeProblem&, Runtime&);
};

extern const Routines kGenericRoutines;
#ifdef __x86_64__
extern const Routines kAvx2Routines;
extern const Routines kAvx512Routines;
#endif

}  // namespace mirgemm::cpu
