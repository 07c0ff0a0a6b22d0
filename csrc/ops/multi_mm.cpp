#include "ops/multi_mm.h"

#include <string>
#include <vector>

#include "ops/error.h"
#include "ops/fp8_mm.h"
#include "ops/products.h"

namespace mirgemm::ops {
namespace {

using OptionalTensors = std::vector<std::optional<Tensor>>;

// An empty list stands for None for every weight.
void fill_up(std::string_view name, OptionalTensors& list, size_t weights) {
  if (!list.empty() && list.size() != weights) {
    fail(name, " must be empty or have the length of w, ", weights, ", got ", list.size());
  }
  list.resize(weights);
}

// One checked call of fp8_mm for each weight.
std::vector<Fp8MmArguments> pop_products(Stack& stack) {
  const auto x = stack.pop<Tensor>();
  const auto weights = stack.pop<std::vector<Tensor>>();
  const auto x_scale = stack.pop<std::optional<Tensor>>();
  auto scales = stack.pop<OptionalTensors>();
  auto biases = stack.pop<OptionalTensors>();
  const Fp8Options options(stack);
  if (weights.empty()) fail("w must hold at least one weight, got none");
  fill_up("w_scale", scales, weights.size());
  fill_up("bias", biases, weights.size());

  std::vector<Fp8MmArguments> products;
  products.reserve(weights.size());
  for (size_t i = 0; i < weights.size(); ++i) {
    const std::string index = '[' + std::to_string(i) + ']';
    const Fp8Tensors tensors{
        .x = x,
        .w = weights[i],
        .x_scale = x_scale,
        .w_scale = scales[i],
        .bias = biases[i],
        .names = {.w = "w" + index, .w_scale = "w_scale" + index, .bias = "bias" + index}};
    products.emplace_back(tensors, options).check();
  }
  return products;
}

}  // namespace

void fp8_multi_mm_op(Stack stack) {
  const std::vector<Fp8MmArguments> products = pop_products(stack);
  Call call(products.front().x);
  std::vector<Tensor> results;
  std::vector<Problem> problems;
  results.reserve(products.size());
  problems.reserve(products.size());
  for (const Fp8MmArguments& args : products) {
    const Tensor& y =
        results.emplace_back(allocate(args.x, args.output_shape(), args.output_dtype()));
    if (y.numel() == 0) continue;
    problems.push_back(problems.empty() ? prepare_product(call, args)
                                        : with_weight_of(call, args, problems.front()));
    problems.back().y.data = y.mutable_data_ptr();
  }
  run_products(call, problems);
  stack.push(results);
}

}  // namespace mirgemm::ops
