// What the families of both GPU back ends have in common. Plain C++, so that every build can plan.
#pragma once

#include "config/backend.h"

namespace mirgemm::gpu {

// What keeps any tensor-core kernel from a problem, if x reaches it as `x`.
const char* tensor_core_obstacle(const Kernel& kernel, const Problem& problem, DType x);

// Why a kernel with a fused epilogue cannot run the problem's fusion, or null if it can.
const char* fusion_obstacle(const Kernel& kernel, const Problem& problem);

// A plan that launches a cluster for each tile, and has no cost yet. With a routing it launches
// enough for the most tiles that any offsets could make.
Plan cover_with_tiles(const Candidate& candidate, const Problem& problem);

}  // namespace mirgemm::gpu
