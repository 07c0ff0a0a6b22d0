// An expert block for a few tokens on a GPU, whose choices are not worth sorting.
#pragma once

#include "ops/call.h"
#include "ops/experts_arguments.h"

namespace mirgemm::ops {

// These take the two products as grouped ones, whose x has no memory.
bool is_faster_unsorted(Call& call, const ExpertsArguments& args, const Problem& first,
                        const Problem& second);

// Returns each choice's result, and writes each one's row of it, or kNoRow, to `rows`.
Tensor multiply_unsorted(Call& call, const ExpertsArguments& args, const Choices& choices,
                         const Problem& first, const Problem& second, int32_t* rows);

}  // namespace mirgemm::ops
