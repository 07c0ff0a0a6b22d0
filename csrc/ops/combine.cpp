#include "ops/combine.h"

#include <torch/csrc/stable/ops.h>

#include <array>

#include "ops/call.h"
#include "ops/checks.h"
#include "ops/error.h"

namespace mirgemm::ops {

void combine_op(Stack stack) {
  const auto rows = stack.pop<Tensor>();
  const auto places = stack.pop<Tensor>();
  check_same_device("places", places, "rows", rows);
  check_dtype("rows", rows.scalar_type(), kFloatTypes);
  if (rows.dim() != 2 || places.dim() != 2 || places.scalar_type() != ScalarType::Int) {
    fail("rows and places must be 2-D, and places int32");
  }
  check_rows_and_columns("rows", rows);
  if (places.numel() > INT32_MAX) fail("places must have fewer than 2^31 elements");

  Call call(rows);
  const Tensor y = allocate(rows, std::array{places.size(0), rows.size(1)}, dtype_of(rows));
  if (y.numel() > 0) {
    const bool is_dense = rows.is_contiguous() && is_aligned(address_of(rows), kVectorBytes);
    const Tensor dense_places = call.keep(torch::stable::contiguous(places));
    call.run(Combination{.products = call.matrix(is_dense ? rows : call.dense_copy(rows)),
                         .rows = static_cast<const int32_t*>(address_of(dense_places)),
                         .tokens = static_cast<uint32_t>(places.size(0)),
                         .top_k = static_cast<uint32_t>(places.size(1)),
                         .y = {.data = y.mutable_data_ptr(), .dtype = dtype_of(y)}});
  }
  stack.push(y);
}

}  // namespace mirgemm::ops
