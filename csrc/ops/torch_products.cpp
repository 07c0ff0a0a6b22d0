#include "ops/torch_products.h"

#include <torch/csrc/stable/stableivalue_conversions.h>

#include <array>
#include <optional>

namespace mirgemm::ops {
namespace {

// For an operator that writes to one of its arguments, and returns that.
template <typename... Arguments>
void dispatch(const char* name, const char* overload, const Arguments&... arguments) {
  std::array stack{torch::stable::detail::from(arguments)...};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(name, overload, stack.data(), TORCH_ABI_VERSION));
  torch::stable::detail::to<Tensor>(stack.front());  // and so frees it
}

Tensor tensor_of(const Tensor& like, const Matrix& matrix) {
  return borrow(like, matrix.data, matrix.dtype, std::array{matrix.rows, matrix.cols},
                std::array{matrix.row_stride, matrix.col_stride});
}

// cuBLASLt reads scales and biases as dense vectors, and faults on one that is not aligned.
bool is_readable(const void* data, int64_t size, int64_t stride) {
  return is_aligned(data, kVectorBytes) && (size == 1 || stride == 1);
}

std::optional<Tensor> tensor_of(const Tensor& like, const Bias& bias, int64_t n) {
  if (bias.data == nullptr) return std::nullopt;
  const Tensor stored = borrow(like, bias.data, bias.dtype, std::array{n}, std::array{bias.stride});
  const bool suits = bias.dtype == DType::bf16 && is_readable(bias.data, n, bias.stride);
  return suits ? stored : copy_of(stored, DType::bf16);
}

// A tensor or row scale as float32 factors, in a shape that is 1 along K.
Tensor factors_of(const Tensor& like, const ScaleGrid& scale, std::array<int64_t, 2> shape) {
  if (scale.data == nullptr) {
    const Tensor ones = allocate(like, shape, DType::f32);
    fill(ones, 1);
    return ones;
  }
  const int64_t size = shape[0] * shape[1];
  const int64_t stride = scale.block_rows == kWhole ? 0 : scale.row_stride;
  if (scale.dtype == DType::f32 && !scale.divides && is_readable(scale.data, size, stride)) {
    return borrow(like, scale.data, scale.dtype, shape, std::array{shape[1], int64_t{1}});
  }
  const Tensor factors =
      copy_of(borrow(like, scale.data, scale.dtype, shape, std::array{stride, stride}), DType::f32);
  if (scale.divides) dispatch("aten::reciprocal_", "", factors);
  return factors;
}

}  // namespace

void torch_scaled_mm(const Tensor& like, const Problem& problem) {
  // PyTorch wants both scales in one form.
  const bool has_rows =
      problem.x.scale.block_rows != kWhole || problem.w.scale.block_rows != kWhole;
  dispatch("aten::_scaled_mm", "out", tensor_of(like, problem.x.values),
           tensor_of(like, problem.w.values.transposed()),
           factors_of(like, problem.x.scale, {has_rows ? problem.m() : 1, 1}),
           factors_of(like, problem.w.scale, {1, has_rows ? problem.n() : 1}),
           tensor_of(like, problem.bias, problem.n()), /*scale_result=*/std::nullopt,
           std::optional(ScalarType::BFloat16), /*use_fast_accum=*/false,
           tensor_of(like, problem.y_matrix()));
}

void torch_linear(const Tensor& like, const Matrix& x, const Matrix& w, const Bias& bias,
                  const Matrix& y) {
  dispatch("aten::linear", "out", tensor_of(like, x), tensor_of(like, w),
           tensor_of(like, bias, w.rows), tensor_of(like, y));
}

void torch_multiply_scales(const Tensor& like, const ScaleGrid& column, int64_t size,
                           const ScaleGrid& single, float* products) {
  dispatch("aten::mul", "out", factors_of(like, column, {size, 1}),
           factors_of(like, single, {1, 1}),
           tensor_of(like, Matrix::dense(products, DType::f32, size, 1)));
}

}  // namespace mirgemm::ops
