// Argument checks that the operators share. The fake kernels make the same checks in the same
// order and with the same words.
#pragma once

#include <optional>
#include <string_view>

#include "core/activation.h"
#include "ops/tensor.h"

namespace mirgemm::ops {

// An `int[]? block` argument: [rows, columns].
using Block = std::optional<Shape>;

struct DTypeSet {
  bool (*contains)(DType);
  const char* text;
};

inline constexpr DTypeSet kFp8Types{is_fp8, "float8_e4m3fn or float8_e5m2"};
inline constexpr DTypeSet kFloatTypes{is_float, "bfloat16, float16 or float32"};
inline constexpr DTypeSet kScaleTypes{
    [](DType dtype) { return is_float(dtype) || dtype == DType::e8m0; },
    "bfloat16, float16, float32 or float8_e8m0fnu"};

// PyTorch lets None pass for a tensor that is not optional.
void check_given(std::string_view name, const Tensor& tensor);

void check_dtype(std::string_view name, ScalarType type, const DTypeSet& allowed);

// At least one dimension, and fewer than 2^31 rows and columns.
void check_rows_and_columns(std::string_view name, const Tensor& tensor);

// int32 or int64.
void check_integers(std::string_view name, const Tensor& tensor);

// [E, N, K], each below 2^31.
void check_stack_shape(std::string_view name, const Tensor& stack);

void check_same_device(std::string_view name, const std::optional<Tensor>& tensor,
                       std::string_view first_name, const Tensor& first);

// An optional float operand that has one element for each of a result's.
void check_elementwise(std::string_view name, const std::optional<Tensor>& tensor, ShapeView shape,
                       std::string_view first_name, const Tensor& first);

Activation parse_activation(std::string_view name);

// Two positive sizes that `values` can be cut by.
void check_block(std::string_view name, const Block& block, std::string_view values_name,
                 const Tensor& values);

void check_amax_limit(std::string_view name, std::optional<double> limit);

// The shape of the scale grid of a tensor that is cut into blocks.
Shape grid_shape(ShapeView shape, const Shape& block);

struct ScaleNames {
  std::string_view values;
  std::string_view scale;
  std::string_view block;
};

// The scale and block arguments make one of the four scale forms of `values`. The weights of
// experts have a fifth: one scale for each expert.
void check_scale(const ScaleNames& names, const Tensor& values, const std::optional<Tensor>& scale,
                 const Block& block, bool of_experts = false);

}  // namespace mirgemm::ops
