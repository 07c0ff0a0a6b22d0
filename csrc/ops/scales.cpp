#include "ops/scales.h"

#include <algorithm>

namespace mirgemm::ops {
namespace {

ScaleGrid block_grid(const Matrix& scales, const Shape& block, const Tensor& values) {
  const BlockSize size = block_size(block, shape_of(values).back());
  return {.data = scales.data,
          .dtype = scales.dtype,
          .block_rows = size.rows,
          .block_cols = size.cols,
          .row_stride = scales.row_stride,
          .col_stride = scales.col_stride};
}

}  // namespace

BlockSize block_size(const Shape& block, int64_t cols) {
  return {.rows = static_cast<int32_t>(std::min<int64_t>(block.front(), kWhole)),
          .cols = block.back() >= cols ? kWhole : static_cast<int32_t>(block.back())};
}

ScaleGrid scale_grid(Call& call, const Tensor& values, const std::optional<Tensor>& scale,
                     const Block& block) {
  if (!scale) return {};
  if (block) return block_grid(call.matrix(*scale), *block, values);
  const std::optional<int64_t> stride = merged_stride(*scale, scale->dim());
  return {.data = address_of(stride ? *scale : call.dense_copy(*scale)),
          .dtype = dtype_of(*scale),
          .block_rows = scale->numel() == 1 ? kWhole : 1,
          .row_stride = stride.value_or(1)};
}

ScaleGrid expert_scale_grid(const Tensor& values, const std::optional<Tensor>& scale,
                            const Block& block) {
  if (!scale) return {};
  ScaleGrid grid{.data = address_of(*scale), .dtype = dtype_of(*scale)};
  if (block) {
    grid = block_grid(view_as_matrices(*scale).value_or(Operand{}).values, *block, values);
  } else if (scale->dim() > 1 && scale->size(1) > 1) {
    grid.block_rows = 1;
    grid.row_stride = scale->stride(1);
  }
  grid.expert_stride = expert_stride_of(*scale);
  return grid;
}

Groups groups_of(const Tensor& values, BlockSize block, bool across_matrices) {
  const ShapeView shape = shape_of(values);
  const auto rows = static_cast<int32_t>(row_count(shape));
  const auto cols = static_cast<int32_t>(shape.back());
  const int32_t matrix_rows =
      across_matrices || shape.size() == 1 ? rows : static_cast<int32_t>(shape[shape.size() - 2]);
  return {.rows = rows,
          .cols = cols,
          .matrix_rows = matrix_rows,
          .block_rows = std::min(block.rows, matrix_rows),
          .block_cols = std::min(block.cols, cols)};
}

Groups groups_of(const Tensor& values, const ScaleGrid& grid, const Block& block) {
  return groups_of(values, {.rows = grid.block_rows, .cols = grid.block_cols}, !block);
}

}  // namespace mirgemm::ops
