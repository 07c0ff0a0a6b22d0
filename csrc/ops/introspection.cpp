#include "ops/introspection.h"

#include <optional>
#include <string>
#include <utility>

#include "config/name.h"
#include "cuda/device.h"
#include "cuda/launch.h"
#include "explain/explanation.h"
#include "explain/fitting.h"
#include "explain/occupancy.h"
#include "explain/report.h"
#include "explain/targets.h"
#include "explain/text.h"
#include "ops/call.h"
#include "ops/error.h"
#include "ops/fp8_mm.h"
#include "ops/tiled_mm.h"

namespace mirgemm::ops {
namespace {

DeviceInfo target_device(const std::string& target, const Tensor& x) {
  if (!target.empty()) return explain::target_named(target);
  if (is_meta(x)) fail("meta tensors need a target to plan for");
  return Call(x).device();
}

// The tensors that become a Problem's x and w.
std::pair<Tensor, Tensor> operands(const Fp8MmArguments& args) { return {args.x, args.w}; }
std::pair<Tensor, Tensor> operands(const TiledMmArguments& args) { return {args.a, args.b}; }

// Why the call needs no kernel, or null if it needs one.
const char* idle_reason(const Tensor& x, const Tensor& w) {
  if (row_count(shape_of(x)) == 0 || w.size(w.dim() - 2) == 0) {
    return "The output is empty, so nothing runs.";
  }
  return row_count(shape_of(w)) == 0 ? "There are no experts, so y is filled with zeros." : nullptr;
}

explain::Copies copies(const Call& rehearsal, const Fp8MmArguments& args) {
  if (!rehearsal.would_copy(args.x)) return {};
  return {.x = args.act_quant == ActQuant::none ? explain::Copy::unaligned
                                                : explain::Copy::uneven_rows};
}

explain::Copies copies(const Call& rehearsal, const TiledMmArguments& args) {
  return needed_copies(args, rehearsal.device());
}

// A GPU that is there is asked, as registers vary with the architecture and the toolkit.
int blocks_per_sm(const Candidate& candidate, const DeviceInfo& device, bool is_there) {
  if (!candidate.kernel().is_cuda()) return 0;
  if constexpr (kWithCuda) {
    if (is_there) return gpu::blocks_per_sm(candidate);
  }
  return explain::likely_blocks_per_sm(candidate, device);
}

}  // namespace

void catalogue_op(Stack stack) { stack.push(explain::catalogue_json()); }

void force_kernel_op(Stack stack) {
  stack.push(std::exchange(forced_kernels(), plan::Shortlist(stack.pop<std::string>())).pattern());
}

template <typename Arguments>
void plan_op(Stack stack) {
  Arguments args(stack);
  const auto target = stack.pop<std::string>();
  args.check();

  const auto [x, w] = operands(args);
  Call rehearsal(x, target_device(target, x));
  if (idle_reason(x, w) != nullptr) {
    stack.push(explain::empty_plan_json());
  } else {
    const Problem problem = prepare_product(rehearsal, args);
    stack.push(explain::plan_json(problem, rehearsal.device(), forced_kernels()));
  }
}

template <typename Arguments>
void explain_op(Stack stack) {
  Arguments args(stack);
  const auto place = stack.pop<std::optional<Tensor>>();
  const auto target = stack.pop<std::string>();
  args.check();

  std::optional<Call> on_device;  // keeps it current
  if (place) on_device.emplace(*place);
  const DeviceInfo device = on_device ? on_device->device() : explain::target_named(target);
  const auto [x, w] = operands(args);
  if (const char* reason = idle_reason(x, w))
    return stack.push(explain::idle_explanation_json(reason));

  Call call(x, device);
  const Problem problem = prepare_product(call, args);
  const Plan plan = call.plan(problem);
  stack.push(explain::explanation_json(
      {.problem = problem,
       .device = device,
       .plan = plan,
       .blocks_per_sm = blocks_per_sm(plan.candidate, device, on_device.has_value()),
       .copies = copies(call, args)},
      forced_kernels()));
}

template <typename Arguments>
void slopes_op(Stack stack) {
  Arguments args(stack);
  const auto kernels = stack.pop<std::string>();
  args.check();
  Call rehearsal(operands(args).first, kH100);
  stack.push(explain::slopes_json(prepare_product(rehearsal, args), kH100, kernels));
}

void cost_constants_op(Stack stack) { stack.push(explain::constants_json()); }

void set_cost_constant_op(Stack stack) {
  const auto name = stack.pop<std::string>();
  explain::set_constant(name, stack.pop<double>());
}

template void slopes_op<Fp8MmArguments>(Stack);
template void slopes_op<Fp8GroupedMmArguments>(Stack);
template void slopes_op<TiledMmArguments>(Stack);
template void plan_op<Fp8MmArguments>(Stack);
template void plan_op<Fp8GroupedMmArguments>(Stack);
template void plan_op<TiledMmArguments>(Stack);
template void explain_op<Fp8MmArguments>(Stack);
template void explain_op<Fp8GroupedMmArguments>(Stack);
template void explain_op<TiledMmArguments>(Stack);

void build_info_op(Stack stack) {
  namespace json = explain::json;
  if constexpr (kWithCuda) {
    const int version = gpu::toolkit_version();
    stack.push(json::object(
        {{"cuda", json::text(explain::words(version / 1000, '.', version % 1000 / 10))},
         {"architectures", json::text(gpu::built_architectures())}}));
  } else {
    stack.push(json::object({}));
  }
}

void back_end_op(Stack stack) {
  const DeviceInfo device = Call(stack.pop<Tensor>()).device();
  if (device.is_cuda) {
    stack.push(std::string(device.runs_sm90 ? "sm90" : "portable"));
  } else {
    stack.push(std::string("cpu_") + name_of(device.isa));
  }
}

}  // namespace mirgemm::ops
