#include "ops/fp8_result.h"

#include <utility>

#include "ops/error.h"
#include "ops/scales.h"

namespace mirgemm::ops {

QuantizeOptions pop_result_options(Stack& stack, std::optional<Tensor> scale) {
  return {.block = stack.pop<Block>(),
          .scale = std::move(scale),
          .pow2 = stack.pop<bool>(),
          .amax_limit = stack.pop<std::optional<double>>()};
}

void check_result_options(const QuantizeOptions& options, const Fp8ResultNames& names,
                          std::string_view first_name, const Tensor& first) {
  const Block& block = options.block;
  if (block && (block->size() != 2 || block->front() != 1 || block->back() <= 0)) {
    fail(names.block, " must be [1, k] with k above 0, got ", to_text(*block));
  }
  check_amax_limit(names.amax_limit, options.amax_limit);
  if (!options.scale) return;

  check_same_device(names.scale, options.scale, first_name, first);
  check_dtype(names.scale, options.scale->scalar_type(), kScaleTypes);
  if (options.scale->numel() != 1) {
    fail(names.scale, " must have one element, got shape ", to_text(shape_of(*options.scale)));
  }
  if (block) fail(names.block, " must be None with a given scale, got ", to_text(*block));
  if (options.pow2) fail(names.pow2, " must be False with a given scale, got True");
  if (options.amax_limit) {
    fail(names.amax_limit, " must be None with a given scale, got ", *options.amax_limit);
  }
}

Fp8Result::Fp8Result(const Tensor& like, ShapeView shape, const QuantizeOptions& options)
    : options_(&options),
      q_(allocate(like, shape, DType::e4m3)),
      scale_(allocate(like, options.scale_shape(shape), DType::f32)) {
  if (!is_empty()) return;
  if (options.scale) {
    copy_into(scale_, *options.scale);
  } else {
    fill(scale_, options.rule().scale(0));
  }
}

Fp8Output Fp8Result::output() const {
  Fp8Output out{.q = static_cast<uint8_t*>(q_.mutable_data_ptr()),
                .rule = options_->rule(),
                .given = {},
                .scales = {.data = static_cast<float*>(scale_.mutable_data_ptr())}};
  const int64_t cols = shape_of(q_).back();
  if (options_->block) out.block_cols = block_size(*options_->block, cols).cols;
  if (options_->scale) {
    out.given = {.data = address_of(*options_->scale), .dtype = dtype_of(*options_->scale)};
  } else {
    out.scales.row_stride = ceil_div(cols, out.block_cols);
  }
  return out;
}

void Fp8Result::quantize_from(Call& call, const Tensor& values) const {
  call.run(describe_quantize(call, values, *options_, {.q = q_, .scale = scale_}));
  if (options_->scale) copy_into(scale_, *options_->scale);
}

void Fp8Result::push_to(Stack& stack) const {
  stack.push(q_);
  stack.push(scale_);
}

}  // namespace mirgemm::ops
