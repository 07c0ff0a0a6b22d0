#include "ops/fused_mm_arguments.h"

#include <algorithm>
#include <utility>

#include "ops/error.h"

namespace mirgemm::ops {

FusedMmArguments FusedMmArguments::pop(Stack& stack, bool has_out_scale) {
  Fp8Tensors tensors = Fp8Tensors::pop(stack);
  const auto up = stack.pop<std::optional<Tensor>>();
  const auto up_scale = stack.pop<std::optional<Tensor>>();
  const auto up_bias = stack.pop<std::optional<Tensor>>();
  auto residual = stack.pop<std::optional<Tensor>>();
  auto out_scale = has_out_scale ? stack.pop<std::optional<Tensor>>() : std::nullopt;
  auto activation_name = stack.pop<std::string>();
  const bool merged = stack.pop<bool>();

  FusedMmArguments args{.gate = {std::move(tensors), Fp8Options(stack)},
                        .up = std::nullopt,
                        .stray_argument = nullptr,
                        .residual = std::move(residual),
                        .out_scale = std::move(out_scale),
                        .activation_name = std::move(activation_name),
                        .merged = merged};
  if (up) {
    args.up.emplace(Fp8Tensors{.x = args.gate.x,
                               .w = *up,
                               .x_scale = args.gate.x_scale,
                               .w_scale = up_scale,
                               .bias = up_bias,
                               .names = {.w = "up", .w_scale = "up_scale", .bias = "up_bias"}},
                    args.gate);
  } else if (up_scale || up_bias) {
    args.stray_argument = up_scale ? "up_scale" : "up_bias";
  }
  return args;
}

void FusedMmArguments::check() {
  gate.check();
  const ShapeView w_shape = shape_of(gate.w);
  if (stray_argument != nullptr) fail(stray_argument, " needs up, got None");
  if (up) {
    const ShapeView up_shape = shape_of(up->w);
    if (merged) fail("up must be None with merged=True, got shape ", to_text(up_shape));
    if (!std::ranges::equal(up_shape, w_shape)) {
      fail("up must have the shape of w, ", to_text(w_shape), ", got ", to_text(up_shape));
    }
    up->check();
  }
  if (merged && w_shape.front() % 2 != 0) {
    fail("w must have an even number of rows with merged=True, got shape ", to_text(w_shape));
  }
  if (residual) check_elementwise("residual", residual, output_shape(), "x", gate.x);
  activation = parse_activation(activation_name);
}

Shape FusedMmArguments::output_shape() const {
  Shape shape = gate.output_shape();
  if (merged) shape.back() /= 2;
  return shape;
}

}  // namespace mirgemm::ops
