#include "ops/tensor.h"

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_aten.h>

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>

#include "ops/error.h"

namespace mirgemm::ops {
namespace {

struct TypeEntry {
  ScalarType type;
  const char* python_name;
  std::optional<DType> dtype = std::nullopt;
};

constexpr auto kTypes = std::to_array<TypeEntry>({
    {ScalarType::Float8_e4m3fn, "float8_e4m3fn", DType::e4m3},
    {ScalarType::BFloat16, "bfloat16", DType::bf16},
    {ScalarType::Float, "float32", DType::f32},
    {ScalarType::Half, "float16", DType::f16},
    {ScalarType::Float8_e5m2, "float8_e5m2", DType::e5m2},
    {ScalarType::Float8_e8m0fnu, "float8_e8m0fnu", DType::e8m0},
    {ScalarType::Double, "float64"},
    {ScalarType::Bool, "bool"},
    {ScalarType::Char, "int8"},
    {ScalarType::Short, "int16"},
    {ScalarType::Int, "int32"},
    {ScalarType::Long, "int64"},
    {ScalarType::Byte, "uint8"},
    {ScalarType::UInt16, "uint16"},
    {ScalarType::UInt32, "uint32"},
    {ScalarType::UInt64, "uint64"},
    {ScalarType::ComplexHalf, "complex32"},
    {ScalarType::ComplexFloat, "complex64"},
    {ScalarType::ComplexDouble, "complex128"},
    {ScalarType::Float8_e4m3fnuz, "float8_e4m3fnuz"},
    {ScalarType::Float8_e5m2fnuz, "float8_e5m2fnuz"},
    {ScalarType::Float4_e2m1fn_x2, "float4_e2m1fn_x2"},
});

int32_t abi_code_of(DType dtype) {
  const ScalarType type = std::ranges::find(kTypes, dtype, &TypeEntry::dtype)->type;
  return torch::stable::detail::to<int32_t>(torch::stable::detail::from(type));
}

int32_t device_type_of(const Tensor& tensor) {
  int32_t type = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &type));
  return type;
}

// A dimension of size 1 may have any stride, so it gets the one that suits the kernels.
Matrix view_rows(const Tensor& tensor, int64_t rows, int64_t row_stride) {
  const int64_t cols = shape_of(tensor).back();
  return {.data = address_of(tensor),
          .dtype = dtype_of(tensor),
          .rows = rows,
          .cols = cols,
          .row_stride = rows == 1 ? round_up(cols, kVectorBytes) : row_stride,
          .col_stride = cols <= 1 ? 1 : strides_of(tensor).back()};
}

}  // namespace

std::optional<DType> find_dtype(ScalarType type) {
  const auto* entry = std::ranges::find(kTypes, type, &TypeEntry::type);
  return entry == kTypes.end() ? std::nullopt : entry->dtype;
}

DType dtype_of(ScalarType type) {
  const std::optional<DType> dtype = find_dtype(type);
  if (!dtype) fail("unsupported dtype ", to_text(type));
  return *dtype;
}

DType dtype_of(const Tensor& tensor) { return dtype_of(tensor.scalar_type()); }

ShapeView shape_of(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  return {sizes.data(), sizes.size()};
}

ShapeView strides_of(const Tensor& tensor) {
  const auto strides = tensor.strides();
  return {strides.data(), strides.size()};
}

int64_t row_count(ShapeView shape) {
  return std::reduce(shape.begin(), shape.end() - 1, int64_t{1}, std::multiplies<>());
}

std::string to_text(ScalarType type) {
  const auto* entry = std::ranges::find(kTypes, type, &TypeEntry::type);
  if (entry == kTypes.end()) return torch::headeronly::toString(type);
  return std::string("torch.") + entry->python_name;
}

std::string to_text(ShapeView shape) {
  std::string text = "[";
  for (const int64_t size : shape) {
    if (text.size() > 1) text += ", ";
    text += std::to_string(size);
  }
  return text + "]";
}

std::string device_text(const Tensor& tensor) {
  if (tensor.is_cuda()) return "cuda:" + std::to_string(tensor.get_device_index());
  if (tensor.is_cpu()) return "cpu";
  return is_meta(tensor) ? "meta" : "an unsupported device";
}

bool on_same_device(const Tensor& a, const Tensor& b) {
  return device_type_of(a) == device_type_of(b) && a.get_device_index() == b.get_device_index();
}

bool is_meta(const Tensor& tensor) {
  return device_type_of(tensor) == aoti_torch_device_type_meta();
}

const void* address_of(const Tensor& tensor) {
  if (!is_meta(tensor)) return tensor.const_data_ptr();
  return stand_in_address(tensor.storage_offset() * tensor.element_size());
}

std::optional<int64_t> merged_stride(const Tensor& tensor, size_t dims) {
  const ShapeView shape = shape_of(tensor);
  const ShapeView strides = strides_of(tensor);
  int64_t stride = 0;
  int64_t size = 1;
  for (size_t dim = dims; dim-- > 0;) {
    if (shape[dim] == 1) continue;
    if (size == 1) stride = strides[dim];
    if (strides[dim] != stride * size) return std::nullopt;
    size *= shape[dim];
  }
  return stride;
}

int64_t expert_stride_of(const Tensor& tensor) {
  return tensor.dim() > 0 && tensor.size(0) > 1 ? tensor.stride(0) : 0;
}

std::optional<Matrix> view_as_matrix(const Tensor& tensor) {
  const ShapeView shape = shape_of(tensor);
  const std::optional<int64_t> row_stride = merged_stride(tensor, shape.size() - 1);
  if (!row_stride) return std::nullopt;
  return view_rows(tensor, row_count(shape), *row_stride);
}

std::optional<Operand> view_as_matrices(const Tensor& tensor) {
  const size_t row_dim = shape_of(tensor).size() - 2;
  const std::optional<int64_t> batch_stride = merged_stride(tensor, row_dim);
  if (!batch_stride) return std::nullopt;
  return Operand{
      .values = view_rows(tensor, shape_of(tensor)[row_dim], strides_of(tensor)[row_dim]),
      .batch_stride = *batch_stride};
}

Tensor borrow(const Tensor& like, const void* data, DType dtype, ShapeView shape,
              ShapeView strides) {
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(
      aoti_torch_create_tensor_from_blob(const_cast<void*>(data), std::ssize(shape), shape.data(),
                                         strides.data(), /*storage_offset=*/0, abi_code_of(dtype),
                                         device_type_of(like), like.get_device_index(), &handle));
  return Tensor(handle);
}

Tensor allocate(const Tensor& like, ShapeView shape, DType dtype, int row_bytes) {
  Shape strides(shape.size());
  int64_t stride = 1;
  for (size_t dim = shape.size(); dim-- > 0;) {
    strides[dim] = stride;
    stride *= std::max<int64_t>(shape[dim], 1);
    if (dim + 1 == shape.size()) stride = round_up(stride, ceil_div(row_bytes, bytes_of(dtype)));
  }
  return allocate_strided(like, shape, strides, dtype);
}

Tensor allocate_strided(const Tensor& like, ShapeView shape, ShapeView strides, DType dtype) {
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(std::ssize(shape), shape.data(), strides.data(), abi_code_of(dtype),
                               device_type_of(like), like.get_device_index(),
                               &handle) != AOTI_TORCH_SUCCESS) {
    fail("could not allocate a ", to_text(shape), " ", name_of(dtype), " tensor on ",
         device_text(like), "; it is probably out of memory");
  }
  return Tensor(handle);
}

Tensor copy_of(const Tensor& tensor, DType dtype) {
  Tensor copy = allocate(tensor, shape_of(tensor), dtype);
  copy_into(copy, tensor);
  return copy;
}

void copy_into(const Tensor& to, const Tensor& from) {
  TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(to.get(), from.get(), /*non_blocking=*/1));
}

void fill(const Tensor& tensor, float value) {
  TORCH_ERROR_CODE_CHECK(aoti_torch_aten_fill__Scalar(tensor.get(), value));
}

}  // namespace mirgemm::ops
