// From checked scale and block arguments to the core's grids.
#pragma once

#include <optional>

#include "core/quantization.h"
#include "ops/call.h"
#include "ops/checks.h"

namespace mirgemm::ops {

struct BlockSize {
  int32_t rows;
  int32_t cols;
};

inline constexpr BlockSize kTensorBlock{.rows = kWhole, .cols = kWhole};
inline constexpr BlockSize kRowBlock{.rows = 1, .cols = kWhole};

// A block argument, for a tensor with `cols` columns.
BlockSize block_size(const Shape& block, int64_t cols);

// The grid's rows run through all leading dimensions of `values`, which is not empty.
ScaleGrid scale_grid(Call& call, const Tensor& values, const std::optional<Tensor>& scale,
                     const Block& block);

// The first expert's grid and the way to the others', for a scale of weights that are not empty,
// [E, N, K], or for a static scale of x.
ScaleGrid expert_scale_grid(const Tensor& values, const std::optional<Tensor>& scale,
                            const Block& block);

// `across_matrices` lets blocks run on from one matrix of a stack into the next.
Groups groups_of(const Tensor& values, BlockSize block, bool across_matrices);

// The groups that scale_grid's result has scales for.
Groups groups_of(const Tensor& values, const ScaleGrid& grid, const Block& block);

}  // namespace mirgemm::ops
