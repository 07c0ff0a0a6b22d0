#include "ops/tiled_mm_arguments.h"

#include <algorithm>
#include <string_view>

#include "ops/error.h"

namespace mirgemm::ops {
namespace {

Precision parse_precision(std::string_view name) {
  if (name == "fp32") return Precision::fp32;
  if (name == "tf32") return Precision::tf32;
  fail(R"(precision must be "fp32" or "tf32", got ")", name, '"');
}

ShapeView leading_sizes(ShapeView shape) { return shape.first(shape.size() - 2); }

int64_t matrix_count(ShapeView shape) { return row_count(shape.first(shape.size() - 1)); }

void check_matrices(std::string_view name, ShapeView shape) {
  if (shape.size() < 2) fail(name, " must have at least 2 dimensions, got shape ", to_text(shape));
  if (std::max({matrix_count(shape), shape[shape.size() - 2], shape.back()}) > INT32_MAX) {
    fail(name, " must have fewer than 2^31 matrices, rows and columns, got shape ", to_text(shape));
  }
}

}  // namespace

TiledMmArguments::TiledMmArguments(Stack& stack)
    : a(stack.pop<Tensor>()),
      b(stack.pop<Tensor>()),
      precision_name(stack.pop<std::string>()),
      out_dtype(stack.pop<std::optional<ScalarType>>()) {}

void TiledMmArguments::check() {
  check_given("a", a);
  check_given("b", b);
  check_same_device("b", b, "a", a);

  check_dtype("a", a.scalar_type(), kFloatTypes);
  if (b.scalar_type() != a.scalar_type()) {
    fail("b must have the dtype of a, ", to_text(a.scalar_type()), ", got ",
         to_text(b.scalar_type()));
  }
  if (out_dtype) check_dtype("out_dtype", *out_dtype, kFloatTypes);

  const ShapeView a_shape = shape_of(a);
  const ShapeView b_shape = shape_of(b);
  check_matrices("a", a_shape);
  check_matrices("b", b_shape);
  if (b_shape.back() != a_shape.back()) {
    fail("b must have shape [..., N, ", a_shape.back(), "] for a of shape ", to_text(a_shape),
         ", got ", to_text(b_shape), "; for a @ b, pass b.mT");
  }
  if (b_shape.size() > 2 && !std::ranges::equal(leading_sizes(a_shape), leading_sizes(b_shape))) {
    fail("b must be 2-D or have the leading sizes of a, ", to_text(leading_sizes(a_shape)),
         ", got shape ", to_text(b_shape));
  }
  const Precision asked = parse_precision(precision_name);
  if (dtype_of(a) == DType::f32) precision = asked;
}

int64_t TiledMmArguments::batches() const { return matrix_count(shape_of(a)); }

DType TiledMmArguments::output_dtype() const {
  return dtype_of(out_dtype.value_or(a.scalar_type()));
}

Shape TiledMmArguments::output_shape() const {
  Shape shape(shape_of(a).begin(), shape_of(a).end());
  shape.back() = b.size(b.dim() - 2);
  return shape;
}

}  // namespace mirgemm::ops
