#include "ops/experts_arguments.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "ops/error.h"

namespace mirgemm::ops {
namespace {

WeightNames names_of(const std::string& stack) {
  return {.w = stack,
          .w_scale = stack + "_scale",
          .bias = stack + "_bias",
          .w_block = stack + "_block",
          .x_scale = stack + "_input_scale"};
}

GateLayout parse_gate(std::string_view name) {
  if (name == "halves") return GateLayout::halves;
  if (name == "interleaved") return GateLayout::interleaved;
  if (name == "none") return GateLayout::none;
  fail(R"(gate must be "halves", "interleaved" or "none", got ")", name, '"');
}

void check_choices(const ExpertsArguments& args) {
  const Tensor& x = args.x();
  check_given("x", x);
  check_given("top_k_ids", args.top_k_ids);
  check_given("top_k_weights", args.top_k_weights);
  check_dtype("x", x.scalar_type(), kFloatTypes);
  if (x.dim() != 2) fail("x must be 2-D, [T, H], got shape ", to_text(shape_of(x)));
  check_rows_and_columns("x", x);

  const ShapeView shape = shape_of(args.top_k_ids);
  check_same_device("top_k_ids", args.top_k_ids, "x", x);
  check_integers("top_k_ids", args.top_k_ids);
  if (shape.size() != 2 || shape.front() != x.size(0)) {
    fail("top_k_ids must have shape [", x.size(0), ", top_k], got ", to_text(shape));
  }
  if (args.top_k_ids.numel() > INT32_MAX) {
    fail("top_k_ids must have fewer than 2^31 elements, got shape ", to_text(shape));
  }
  check_elementwise("top_k_weights", args.top_k_weights, shape, "x", x);

  if (!args.expert_map) return;
  check_same_device("expert_map", args.expert_map, "x", x);
  check_integers("expert_map", *args.expert_map);
  if (args.expert_map->dim() != 1) {
    fail("expert_map must be 1-D, got shape ", to_text(shape_of(*args.expert_map)));
  }
}

void check_stacks(const ExpertsArguments& args) {
  for (const Fp8MmArguments* stack : {&args.gate_up, &args.down}) {
    check_given(stack->names.w, stack->w);
    stack->check_devices();
    check_dtype(stack->names.w, stack->w.scalar_type(), kFp8Types);
    check_stack_shape(stack->names.w, stack->w);
  }
  const ShapeView down = shape_of(args.down.w);
  const int64_t hidden = args.x().size(1);
  if (down[1] != hidden || down[2] == 0) {
    fail("down must have shape [E, ", hidden, ", I] for x of shape ", to_text(shape_of(args.x())),
         ", with I above 0, got ", to_text(down));
  }
  const std::array expected{down[0], args.gate == GateLayout::none ? down[2] : 2 * down[2], hidden};
  if (!std::ranges::equal(shape_of(args.gate_up.w), expected)) {
    fail("gate_up must have shape ", to_text(expected), " for down of shape ", to_text(down),
         R"( and gate=")", args.gate_name, R"(", got )", to_text(shape_of(args.gate_up.w)));
  }
}

Clamp checked_clamp(const ExpertsArguments& args) {
  check_amax_limit("limit", args.limit);
  if (!(args.alpha > 0) || std::isinf(args.alpha)) {
    fail("alpha must be finite and above 0, got ", args.alpha);
  }
  if (args.gate == GateLayout::none && (args.limit || args.alpha != 1 || args.up_offset != 0)) {
    fail(R"(limit, alpha and up_offset need a gate, got gate="none")");
  }
  return {.limit = static_cast<float>(args.limit.value_or(INFINITY)),
          .alpha = static_cast<float>(args.alpha),
          .inverse_alpha = static_cast<float>(1 / args.alpha),
          .up_offset = static_cast<float>(args.up_offset)};
}

}  // namespace

ExpertsArguments ExpertsArguments::pop(Stack& stack) {
  const auto x = stack.pop<Tensor>();
  auto top_k_ids = stack.pop<Tensor>();
  auto top_k_weights = stack.pop<Tensor>();
  const auto pop_stack = [&](const WeightNames& names) {
    return Fp8MmArguments(Fp8Tensors{.x = x,
                                     .w = stack.pop<Tensor>(),
                                     .x_scale = std::nullopt,
                                     .w_scale = std::nullopt,
                                     .bias = std::nullopt,
                                     .names = names},
                          Fp8Options());
  };
  ExpertsArguments args{.gate_up = pop_stack(names_of("gate_up")),
                        .down = pop_stack(names_of("down")),
                        .top_k_ids = std::move(top_k_ids),
                        .top_k_weights = std::move(top_k_weights)};

  const auto pop_each = [&]<typename T, typename Owner>(T Owner::* member) {
    args.gate_up.*member = stack.pop<T>();
    args.down.*member = stack.pop<T>();
  };
  const auto pop_shared = [&]<typename T>(T Fp8Options::* member) {
    args.gate_up.*member = args.down.*member = stack.pop<T>();
  };
  pop_each(&Fp8Tensors::w_scale);
  pop_each(&Fp8Tensors::bias);
  pop_each(&Fp8Tensors::x_scale);
  args.expert_map = stack.pop<std::optional<Tensor>>();
  pop_each(&Fp8Options::w_block);
  pop_shared(&Fp8Options::x_block);
  pop_shared(&Fp8Options::act_quant_name);
  pop_shared(&Fp8Options::act_pow2);
  pop_shared(&Fp8Options::act_amax_limit);
  pop_shared(&Fp8Options::accum_name);
  args.activation_name = stack.pop<std::string>();
  args.gate_name = stack.pop<std::string>();
  args.limit = stack.pop<std::optional<double>>();
  args.alpha = stack.pop<double>();
  args.up_offset = stack.pop<double>();
  args.weights_on_input = stack.pop<bool>();
  return args;
}

void ExpertsArguments::check() {
  check_choices(*this);
  gate = parse_gate(gate_name);
  check_stacks(*this);
  gate_up.check_companions();
  down.check_companions();
  activation = parse_activation(activation_name);
  clamp = checked_clamp(*this);
}

}  // namespace mirgemm::ops
