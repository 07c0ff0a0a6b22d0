// Reads a routing whose offsets have been checked.
#pragma once

#include <cstdint>

#include "core/operand.h"
#include "core/routing.h"
#include "cpu/workers.h"

namespace mirgemm::cpu {

inline Interval rows_of(const Routing& routing, int64_t expert) {
  return {.begin = expert == 0 ? 0 : routing.offset(expert - 1), .end = routing.offset(expert)};
}

// The rows that belong to some expert.
inline int64_t routed_rows(const Routing& routing) { return routing.offset(routing.experts - 1); }

// An expert's own ScaleGrid or Bias.
template <typename Values>
Values of_expert(Values values, int64_t expert) {
  values.data = static_cast<const uint8_t*>(values.data) +
                (expert * values.expert_stride * bytes_of(values.dtype));
  values.expert_stride = 0;
  return values;
}

}  // namespace mirgemm::cpu
