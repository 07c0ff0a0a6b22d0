#include "ops/checks.h"

#include <algorithm>
#include <array>
#include <string>

#include "ops/error.h"

namespace mirgemm::ops {
namespace {

bool is_row_scale(ShapeView scale, ShapeView values) {
  if (scale.size() == values.size() && scale.back() == 1) scale = scale.first(scale.size() - 1);
  return std::ranges::equal(scale, values.first(values.size() - 1));
}

bool is_expert_scale(ShapeView scale, int64_t experts) {
  return std::ranges::equal(scale, std::array{experts}) ||
         std::ranges::equal(scale, std::array<int64_t, 3>{experts, 1, 1});
}

std::string expert_scale_text(int64_t experts) {
  const std::string count = std::to_string(experts);
  return "one for each expert (shape [" + count + "] or [" + count + ", 1, 1]), ";
}

}  // namespace

void check_given(std::string_view name, const Tensor& tensor) {
  if (!tensor.defined()) fail(name, " must be a tensor, got None");
}

void check_dtype(std::string_view name, ScalarType type, const DTypeSet& allowed) {
  const std::optional<DType> dtype = find_dtype(type);
  if (!dtype || !allowed.contains(*dtype)) {
    fail(name, " must be ", allowed.text, ", got ", to_text(type));
  }
}

void check_rows_and_columns(std::string_view name, const Tensor& tensor) {
  const ShapeView shape = shape_of(tensor);
  if (shape.empty()) fail(name, " must have at least 1 dimension, got shape []");
  if (row_count(shape) > INT32_MAX || shape.back() > INT32_MAX) {
    fail(name, " must have fewer than 2^31 rows and columns, got shape ", to_text(shape));
  }
}

void check_integers(std::string_view name, const Tensor& tensor) {
  const ScalarType type = tensor.scalar_type();
  if (type != ScalarType::Int && type != ScalarType::Long) {
    fail(name, " must be int32 or int64, got ", to_text(type));
  }
}

void check_stack_shape(std::string_view name, const Tensor& stack) {
  const ShapeView shape = shape_of(stack);
  if (shape.size() != 3) fail(name, " must be 3-D, [E, N, K], got shape ", to_text(shape));
  if (std::ranges::max(shape) > INT32_MAX) {
    fail(name, " must have fewer than 2^31 experts, rows and columns, got shape ", to_text(shape));
  }
}

void check_same_device(std::string_view name, const std::optional<Tensor>& tensor,
                       std::string_view first_name, const Tensor& first) {
  if (tensor && !on_same_device(*tensor, first)) {
    fail(name, " must be on the device of ", first_name, ", ", device_text(first), ", got ",
         device_text(*tensor));
  }
}

void check_elementwise(std::string_view name, const std::optional<Tensor>& tensor, ShapeView shape,
                       std::string_view first_name, const Tensor& first) {
  if (!tensor) return;
  check_same_device(name, tensor, first_name, first);
  check_dtype(name, tensor->scalar_type(), kFloatTypes);
  if (!std::ranges::equal(shape_of(*tensor), shape)) {
    fail(name, " must have shape ", to_text(shape), ", got ", to_text(shape_of(*tensor)));
  }
}

Activation parse_activation(std::string_view name) {
  if (name == "none") return Activation::none;
  if (name == "silu") return Activation::silu;
  if (name == "gelu") return Activation::gelu;
  if (name == "gelu_tanh") return Activation::gelu_tanh;
  fail(R"(activation must be "none", "silu", "gelu" or "gelu_tanh", got ")", name, '"');
}

void check_block(std::string_view name, const Block& block, std::string_view values_name,
                 const Tensor& values) {
  if (!block) return;
  if (block->size() != 2 || block->front() <= 0 || block->back() <= 0) {
    fail(name, " must be two positive sizes, got ", to_text(*block));
  }
  if (values.dim() == 1 && block->front() != 1) {
    fail(name, " must be 1 row high for a 1-D ", values_name, ", got ", to_text(*block));
  }
}

void check_amax_limit(std::string_view name, std::optional<double> limit) {
  if (limit && !(*limit > 0)) fail(name, " must be above 0, got ", *limit);
}

Shape grid_shape(ShapeView shape, const Shape& block) {
  Shape grid(shape.begin(), shape.end());
  grid.back() = ceil_div(grid.back(), block.back());
  if (grid.size() > 1) grid[grid.size() - 2] = ceil_div(grid[grid.size() - 2], block.front());
  return grid;
}

void check_scale(const ScaleNames& names, const Tensor& values, const std::optional<Tensor>& scale,
                 const Block& block, bool of_experts) {
  check_block(names.block, block, names.values, values);
  if (!scale) {
    if (block) fail(names.block, " needs ", names.scale, ", got None");
    return;
  }
  check_dtype(names.scale, scale->scalar_type(), kScaleTypes);

  const ShapeView shape = shape_of(values);
  if (block) {
    const Shape grid = grid_shape(shape, *block);
    if (!std::ranges::equal(shape_of(*scale), grid)) {
      fail(names.scale, " must have shape ", to_text(grid), " for ", names.values, " of shape ",
           to_text(shape), " and ", names.block, " ", to_text(*block), ", got ",
           to_text(shape_of(*scale)));
    }
    return;
  }
  if (scale->numel() == 1 || is_row_scale(shape_of(*scale), shape)) return;
  if (of_experts && is_expert_scale(shape_of(*scale), shape.front())) return;
  fail(names.scale, " must have one element, ", of_experts ? expert_scale_text(shape.front()) : "",
       "or one for each row of ", names.values, " (shape ", to_text(shape.first(shape.size() - 1)),
       ", or that with a trailing 1), got ", to_text(shape_of(*scale)),
       "; a grid of block scales needs ", names.block);
}

}  // namespace mirgemm::ops
