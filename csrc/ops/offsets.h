// fp8_grouped_mm's offsets: their checks, and the routing that they stand for.
#pragma once

#include "core/routing.h"
#include "ops/tensor.h"

namespace mirgemm::ops {

// Their dtype and shape.
void check_offsets(const Tensor& offsets, int64_t experts);

Routing routing_of(const Tensor& offsets);

// For offsets in the host's memory: they never fall, and lie in [0, rows].
void check_routing(const Routing& routing, int64_t rows);

}  // namespace mirgemm::ops
