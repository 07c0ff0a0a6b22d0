// Everything that is compiled once for each instruction set.
#pragma once

#include "cpu/routines.h"
#include "cpu/simd/dequantize.h"
#include "cpu/simd/dot.h"
#include "cpu/simd/panel.h"
#include "cpu/simd/quantize.h"
#include "cpu/simd/target.h"

namespace mirgemm::cpu::MIRGEMM_ISA {

inline constexpr Routines kRoutines{.dot_mm = dot::multiply,
                                    .panel_mm = panel::multiply,
                                    .quantize = quantize,
                                    .dequantize = dequantize};

}  // namespace mirgemm::cpu::MIRGEMM_ISA
