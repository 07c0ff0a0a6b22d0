// act_quant: a float x that becomes FP8, before the product's kernel or inside it.
#pragma once

#include "core/fused.h"
#include "core/problem.h"
#include "ops/call.h"
#include "ops/fp8_mm_arguments.h"

namespace mirgemm::ops {

// Sets the problem's x_source, and describes the x that will be made from it.
void describe_quantized_x(Call& call, const Fp8MmArguments& args, const Matrix& source,
                          Problem& problem);

// Scratch memory for that x: for all its computed scales, and `value_rows` rows of its values. The
// result has no stride between columns of scales, which is 1 in a grouped call.
Fp8Output allocate_quantized_x(Call& call, const Problem& problem, int64_t value_rows);

// Starts to make that x in scratch memory.
Operand quantize_x(Call& call, const Problem& problem);

}  // namespace mirgemm::ops
