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

void check_offsets(const Tensor& offsets) {
  check_integers("offsets", offsets);
  if (offsets.dim() != 1 || offsets.size(0) == 0) {
    fail("offsets must have shape [E], an end row for each of one or more experts, got ",
         to_text(shape_of(offsets)));
  }
  check_rows_and_columns("offsets", offsets);
}

Routing routing_of(const Tensor& offsets) {
  return {.offsets = address_of(offsets),
          .is_int64 = offsets.scalar_type() == ScalarType::Long,
          .stride = offsets.stride(0),
          .experts = offsets.size(0)};
}

void check_routing(const Routing& routing, int64_t rows, std::string_view reason) {
  int64_t previous = 0;
  for (int64_t expert = 0; expert < routing.experts; ++expert) {
    const int64_t end = routing.offset(expert);
    if (end < 0 || end > rows) {
      fail("offsets must lie in [0, ", rows, "], as ", reason, ", got ", end, " for expert ",
           expert);
    }
    if (end < previous) {
      fail("offsets must not fall, as each is an expert's end row, got ", end, " for expert ",
           expert, " after ", previous);
    }
    previous = end;
  }
}

}  // namespace mirgemm::ops
