// From PyTorch's tensors to the core's plain views.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/operand.h"

namespace mirgemm::ops {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Shape = std::vector<int64_t>;
using ShapeView = std::span<const int64_t>;

// Nothing for a type that mirgemm does not know.
std::optional<DType> find_dtype(ScalarType type);
// For a type that the checks have accepted.
DType dtype_of(ScalarType type);
DType dtype_of(const Tensor& tensor);

ShapeView shape_of(const Tensor& tensor);
ShapeView strides_of(const Tensor& tensor);
// The product of all sizes but the last.
int64_t row_count(ShapeView shape);

// As Python prints them: "torch.bfloat16", "[2, 3]", "cuda:0".
std::string to_text(ScalarType type);
std::string to_text(ShapeView shape);
std::string device_text(const Tensor& tensor);
bool on_same_device(const Tensor& a, const Tensor& b);
bool is_meta(const Tensor& tensor);

// A meta tensor gets a made-up address with the alignment that a real one would have.
const void* address_of(const Tensor& tensor);

// One stride that steps through the first `dims` dimensions as if they were one, if there is any.
std::optional<int64_t> merged_stride(const Tensor& tensor, size_t dims);

// The stride of the first dimension, or 0 if all experts share what the tensor holds.
int64_t expert_stride_of(const Tensor& tensor);

// The tensor as [rows, last size], if its strides allow that.
std::optional<Matrix> view_as_matrix(const Tensor& tensor);

// The same as [matrices, the last two sizes], for a tensor that has at least two.
std::optional<Operand> view_as_matrices(const Tensor& tensor);

// A tensor over memory on the device of `like`, which it does not own.
Tensor borrow(const Tensor& like, const void* data, DType dtype, ShapeView shape,
              ShapeView strides);

// Uninitialised, on the device of `like`, with each row padded to a multiple of `row_bytes`.
Tensor allocate(const Tensor& like, ShapeView shape, DType dtype, int row_bytes = 1);
Tensor allocate_strided(const Tensor& like, ShapeView shape, ShapeView strides, DType dtype);
Tensor copy_of(const Tensor& tensor, DType dtype);
void copy_into(const Tensor& to, const Tensor& from);
void fill(const Tensor& tensor, float value);

}  // namespace mirgemm::ops
