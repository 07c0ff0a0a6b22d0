#include "ops/dual_result.h"

#include <algorithm>

#include "ops/offsets.h"

namespace mirgemm::ops {
namespace {

Quantized allocate_result(const DualArguments& args, const Shape& codes, const Shape& row_scales) {
  Shape scales = args.block ? grid_shape(codes, *args.block) : row_scales;
  if (args.granularity() == Granularity::tensor) scales = {};
  return {.q = allocate(args.x, codes, DType::e4m3), .scale = allocate(args.x, scales, DType::f32)};
}

Quantized allocate_unwanted(const Tensor& x) {
  return {.q = allocate(x, Shape{0}, DType::e4m3), .scale = allocate(x, Shape{0}, DType::f32)};
}

Quantized allocate_as_is(const DualArguments& args) {
  if (!args.as_is) return allocate_unwanted(args.x);
  return allocate_result(args, args.stacked(args.rows(), args.pitch()),
                         args.stacked(args.rows(), 1));
}

Quantized allocate_transposed(const DualArguments& args) {
  if (!args.transposed) return allocate_unwanted(args.x);
  const Shape codes = args.stacked(args.cols(), args.transposed_pitch());
  if (!args.block) {
    return allocate_result(
        args, codes,
        args.offsets ? Shape{args.offsets->size(0), args.cols(), 1} : args.stacked(args.cols(), 1));
  }
  const Shape grid = grid_shape(codes, *args.block);
  const int64_t height = std::max<int64_t>(grid[grid.size() - 2], 1);
  Shape column_major{height * std::max<int64_t>(grid.back(), 1), 1, height};
  if (grid.size() == 2) column_major.erase(column_major.begin());
  return {.q = allocate(args.x, codes, DType::e4m3),
          .scale = allocate_strided(args.x, grid, column_major, DType::f32)};
}

DualOutput output_of(const Quantized& result) {
  return {.codes = static_cast<uint8_t*>(result.q.mutable_data_ptr()),
          .pitch = shape_of(result.q).back(),
          .scales = static_cast<float*>(result.scale.mutable_data_ptr())};
}

// Gives a result what it has where there are no values.
void clear_scales(const DualArguments& args, const Tensor& scales) {
  if (!args.scale) return fill(scales, kSmallestScale);
  if (scales.numel() > 0) copy_into(scales, *args.scale);
}

}  // namespace

DualResult::DualResult(const DualArguments& args)
    : args_(args),
      is_empty_(args.matrices() == 0 || args.rows() == 0 || args.cols() == 0),
      as_is_(allocate_as_is(args)),
      transposed_(allocate_transposed(args)) {
  if (!is_empty_) return;
  fill(transposed_.q, 0);
  clear_scales(args, as_is_.scale);
  clear_scales(args, transposed_.scale);
}

DualQuantizeProblem DualResult::describe(const Operand& x) const {
  DualQuantizeProblem problem;
  problem.x = x;
  problem.x.values.cols = args_.cols();
  problem.matrices = args_.matrices();
  problem.rows = args_.rows();
  if (args_.index) {
    problem.index = static_cast<const int64_t*>(address_of(*args_.index));
    problem.index_stride = args_.index->stride(0);
  }
  if (args_.offsets) problem.routing = routing_of(*args_.offsets);
  problem.granularity = args_.granularity();
  if (args_.scale) problem.given = static_cast<const float*>(address_of(*args_.scale));
  problem.as_is.pitch = args_.pitch();
  problem.transposed.pitch = args_.transposed_pitch();
  if (args_.as_is) problem.as_is = output_of(as_is_);
  if (args_.transposed) problem.transposed = output_of(transposed_);
  return problem;
}

void DualResult::push_to(Stack& stack) const {
  stack.push(as_is_.q);
  stack.push(as_is_.scale);
  push_transposed_to(stack);
}

void DualResult::push_transposed_to(Stack& stack) const {
  stack.push(transposed_.q);
  stack.push(transposed_.scale);
}

}  // namespace mirgemm::ops
