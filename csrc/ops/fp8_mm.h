// The fp8_mm and fp8_grouped_mm operators.
#pragma once

#include "core/problem.h"
#include "ops/call.h"
#include "ops/fp8_mm_arguments.h"

namespace mirgemm::ops {

// Copying x costs little beside the product, and spares every kernel a second way to load it.
// It also keeps x's layout from choosing the kernel, as accum="invariant" demands.
Matrix with_aligned_rows(Call& call, const Tensor& x);

// The product for checked arguments with M, N and any E above 0, lacking only its output's address.
// Where x must be copied first, this starts that work.
Problem prepare_product(Call& call, const Fp8MmArguments& args);

// A prepared product, with the weight and bias of arguments that differ from its own only in those.
Problem with_weight_of(Call& call, const Fp8MmArguments& args, Problem problem);

void fp8_mm_op(Stack stack);
void fp8_grouped_mm_op(Stack stack);

}  // namespace mirgemm::ops
