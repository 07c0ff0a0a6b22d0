#include "ops/fp8_mm_arguments.h"

#include <algorithm>
#include <string_view>

#include "ops/error.h"
#include "ops/offsets.h"

namespace mirgemm::ops {
namespace {

constexpr DTypeSet kActivationTypes{[](DType dtype) { return is_fp8(dtype) || is_float(dtype); },
                                    "float8_e4m3fn, float8_e5m2, bfloat16, float16 or float32"};

constexpr ScaleNames kXNames{.values = "x", .scale = "x_scale", .block = "x_block"};

ActQuant parse_act_quant(std::string_view name) {
  if (name == "none") return ActQuant::none;
  if (name == "token") return ActQuant::token;
  if (name == "group") return ActQuant::group;
  if (name == "tensor") return ActQuant::tensor;
  if (name == "static") return ActQuant::given;
  fail(R"(act_quant must be "none", "token", "group", "tensor" or "static", got ")", name, '"');
}

Accum parse_accum(std::string_view name) {
  if (name == "precise") return Accum::precise;
  if (name == "fast") return Accum::fast;
  if (name == "invariant") return Accum::invariant;
  fail(R"(accum must be "precise", "fast" or "invariant", got ")", name, '"');
}

void check_dense_shapes(const Tensor& x, std::string_view w_name, const Tensor& w) {
  if (w.dim() != 2) fail(w_name, " must be 2-D, [N, K], got shape ", to_text(shape_of(w)));
  check_rows_and_columns("x", x);
  check_rows_and_columns(w_name, w);
}

void check_grouped_shapes(const Tensor& x, const Tensor& w, const Tensor& offsets) {
  if (x.dim() != 2) fail("x must be 2-D, [T, K], got shape ", to_text(shape_of(x)));
  check_rows_and_columns("x", x);
  check_stack_shape("w", w);
  check_offsets(offsets, w.size(0));
}

void check_operands(const Fp8MmArguments& args) {
  const WeightNames& names = args.names;
  check_given("x", args.x);
  check_given(names.w, args.w);
  if (args.offsets) check_given("offsets", *args.offsets);
  args.check_devices();

  check_dtype("x", args.x.scalar_type(), kActivationTypes);
  check_dtype(names.w, args.w.scalar_type(), kFp8Types);
  if (args.out_dtype) check_dtype("out_dtype", *args.out_dtype, kFloatTypes);

  if (args.offsets) {
    check_grouped_shapes(args.x, args.w, *args.offsets);
  } else {
    check_dense_shapes(args.x, names.w, args.w);
  }
  const ShapeView w_shape = shape_of(args.w);
  if (shape_of(args.x).back() != w_shape.back()) {
    fail("x must have shape [", args.offsets ? "T" : "...", ", ", w_shape.back(), "] for ", names.w,
         " of shape ", to_text(w_shape), ", got ", to_text(shape_of(args.x)));
  }
}

void check_bias(const Fp8MmArguments& args) {
  if (!args.bias) return;
  const WeightNames& names = args.names;
  const ShapeView w_shape = shape_of(args.w);
  check_dtype(names.bias, args.bias->scalar_type(), kFloatTypes);
  const ShapeView w_rows = w_shape.first(w_shape.size() - 1);
  if (!std::ranges::equal(shape_of(*args.bias), w_rows)) {
    fail(names.bias, " must have shape ", to_text(w_rows), ", got ", to_text(shape_of(*args.bias)));
  }
}

void check_mode(const Fp8MmArguments& args) {
  const ActQuant mode = args.act_quant;
  const std::string& name = args.act_quant_name;
  if (args.accum == Accum::invariant && mode == ActQuant::tensor) {
    fail(R"(accum must not be "invariant" with act_quant="tensor", whose scale depends on every )"
         "row of x");
  }
  if (mode != ActQuant::none && is_fp8(dtype_of(args.x))) {
    fail(R"(act_quant must be "none" for an FP8 x, got ")", name, '"');
  }
  if (mode != ActQuant::none && dtype_of(args.w) == DType::e5m2) {
    fail(R"(act_quant must be "none" for a float8_e5m2 )", args.names.w, R"(, got ")", name,
         R"(", an e4m3 recipe; use weight-only (act_quant="none"), or call quantize on x first)");
  }
  if (mode == ActQuant::none || mode == ActQuant::given) {
    if (args.act_pow2) fail(R"(act_pow2 must be False with act_quant=")", name, R"(", got True)");
    if (args.act_amax_limit) {
      fail(R"(act_amax_limit must be None with act_quant=")", name, R"(", got )",
           *args.act_amax_limit);
    }
  }
  check_amax_limit("act_amax_limit", args.act_amax_limit);
}

void check_fp8_x_scale(const Fp8MmArguments& args) {
  check_block("x_block", args.x_block, "x", args.x);
  if (args.x_block && args.x_block->front() != 1 && args.x.dim() != 2) {
    fail("x_block must be 1 row high unless x is 2-D, got ", to_text(*args.x_block),
         " for x of shape ", to_text(shape_of(args.x)));
  }
  check_scale(kXNames, args.x, args.x_scale, args.x_block);
}

void check_static_scale(const Fp8MmArguments& args) {
  const std::string& name = args.names.x_scale;
  if (!args.x_scale) fail(R"(act_quant="static" needs )", name, ", got None");
  const ShapeView shape = shape_of(*args.x_scale);
  const ShapeView experts = shape_of(args.w).first(1);
  const bool is_per_expert = args.is_grouped() && std::ranges::equal(shape, experts);
  if (args.x_scale->numel() != 1 && !is_per_expert) {
    const std::string other_form =
        args.is_grouped() ? ", or one for each expert (shape " + to_text(experts) + ")," : "";
    fail(name, " must have one element", other_form, R"( with act_quant="static", got shape )",
         to_text(shape));
  }
  check_dtype(name, args.x_scale->scalar_type(), kScaleTypes);
}

void check_float_x_scale(const Fp8MmArguments& args) {
  const ActQuant mode = args.act_quant;
  if (args.x_block) {
    if (mode != ActQuant::group) {
      fail(R"(x_block must be None for a float x with act_quant=")", args.act_quant_name,
           R"(", got )", to_text(*args.x_block));
    }
    check_block("x_block", args.x_block, "x", args.x);
    if (args.x_block->front() != 1) {
      fail(R"(x_block must be 1 row high with act_quant="group", got )", to_text(*args.x_block));
    }
  }

  if (mode == ActQuant::given) return check_static_scale(args);
  if (args.x_scale) {
    fail(args.names.x_scale, R"( must be None for a float x with act_quant=")", args.act_quant_name,
         R"(", got shape )", to_text(shape_of(*args.x_scale)));
  }
}

}  // namespace

Fp8Tensors Fp8Tensors::pop(Stack& stack, bool has_offsets) {
  return {.x = stack.pop<Tensor>(),
          .w = stack.pop<Tensor>(),
          .offsets = has_offsets ? std::optional(stack.pop<Tensor>()) : std::nullopt,
          .x_scale = stack.pop<std::optional<Tensor>>(),
          .w_scale = stack.pop<std::optional<Tensor>>(),
          .bias = stack.pop<std::optional<Tensor>>()};
}

Fp8Options::Fp8Options(Stack& stack)
    : x_block(stack.pop<Block>()),
      w_block(stack.pop<Block>()),
      w_scale_divides(stack.pop<bool>()),
      act_quant_name(stack.pop<std::string>()),
      act_pow2(stack.pop<bool>()),
      act_amax_limit(stack.pop<std::optional<double>>()),
      out_dtype(stack.pop<std::optional<ScalarType>>()),
      accum_name(stack.pop<std::string>()) {}

void Fp8MmArguments::check() {
  check_operands(*this);
  check_companions();
}

void Fp8MmArguments::check_devices() const {
  check_same_device(names.w, w, "x", x);
  check_same_device("offsets", offsets, "x", x);
  check_same_device(names.x_scale, x_scale, "x", x);
  check_same_device(names.w_scale, w_scale, "x", x);
  check_same_device(names.bias, bias, "x", x);
}

void Fp8MmArguments::check_companions() {
  check_bias(*this);
  act_quant = parse_act_quant(act_quant_name);
  accum = parse_accum(accum_name);
  check_mode(*this);
  check_scale({.values = names.w, .scale = names.w_scale, .block = names.w_block}, w, w_scale,
              w_block,
              /*of_experts=*/is_grouped());
  if (w_scale_divides && !w_scale) fail("w_scale_divides=True needs ", names.w_scale, ", got None");
  if (is_fp8(dtype_of(x))) {
    check_fp8_x_scale(*this);
  } else {
    check_float_x_scale(*this);
  }
}

Shape Fp8MmArguments::output_shape() const {
  const ShapeView x_shape = shape_of(x);
  Shape shape(x_shape.begin(), x_shape.end());
  shape.back() = w.size(w.dim() - 2);
  return shape;
}

DType Fp8MmArguments::output_dtype() const {
  if (out_dtype) return dtype_of(*out_dtype);
  return is_fp8(dtype_of(x)) ? DType::bf16 : dtype_of(x);
}

}  // namespace mirgemm::ops
