// fp8_grouped_mm's offsets: their checks, and the routing that they stand for.
#pragma once

#include <string_view>

#include "core/routing.h"
#include "ops/tensor.h"

namespace mirgemm::ops {

// Their dtype and shape.
void check_offsets(const Tensor& offsets, int64_t experts);
// The same where they alone say how many experts there are.
void check_offsets(const Tensor& offsets);

Routing routing_of(const Tensor& offsets);

// For offsets in the host's memory: they never fall, and lie in [0, rows].
void check_routing(const Routing& routing, int64_t rows,
                   std::string_view reason = "x has that many rows");

}  // namespace mirgemm::ops
