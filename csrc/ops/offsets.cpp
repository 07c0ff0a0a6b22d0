#include "ops/offsets.h"

#include "ops/checks.h"
#include "ops/error.h"

namespace mirgemm::ops {

void check_offsets(const Tensor& offsets, int64_t experts) {
  check_integers("offsets", offsets);
  if (offsets.dim() != 1 || offsets.size(0) != experts) {
    fail("offsets must have shape [", experts, "], an end row for each expert of w, got ",
         to_text(shape_of(offsets)));
  }
}

Routing routing_of(const Tensor& offsets) {
  return {.offsets = address_of(offsets),
          .is_int64 = offsets.scalar_type() == ScalarType::Long,
          .stride = offsets.stride(0),
          .experts = offsets.size(0)};
}

void check_routing(const Routing& routing, int64_t rows) {
  int64_t previous = 0;
  for (int64_t expert = 0; expert < routing.experts; ++expert) {
    const int64_t end = routing.offset(expert);
    if (end < 0 || end > rows) {
      fail("offsets must lie in [0, ", rows, "], as x has that many rows, got ", end,
           " for expert ", expert);
    }
    if (end < previous) {
      fail("offsets must not fall, as each is an expert's end row, got ", end, " for expert ",
           expert, " after ", previous);
    }
    previous = end;
  }
}

}  // namespace mirgemm::ops
