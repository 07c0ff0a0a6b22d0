#include "ops/introspection.h"

#include <string>
#include <utility>

#include "ops/error.h"
#include "ops/fp8_mm.h"
#include "plan/report.h"

namespace mirgemm::ops {
namespace {

DeviceInfo target_device(const std::string& target, const Tensor& x) {
  if (target == "h100") return kH100;
  if (target == "a100") return kA100;
  if (!target.empty()) fail(R"(target must be "h100" or "a100", got ")", target, '"');
  if (is_meta(x)) fail("meta tensors need a target to plan for");
  return Call(x).device();
}

}  // namespace

void catalogue_op(Stack stack) { stack.push(plan::catalogue_json()); }

void force_kernel_op(Stack stack) {
  stack.push(std::exchange(forced_kernels(), plan::Shortlist(stack.pop<std::string>())).pattern());
}

void plan_fp8_mm_op(Stack stack) {
  Fp8MmArguments args(stack);
  const auto target = stack.pop<std::string>();
  args.check();

  Call rehearsal(args.x, target_device(target, args.x));
  if (row_count(shape_of(args.x)) == 0 || args.w.size(0) == 0) {
    stack.push(plan::empty_plan_json());
  } else {
    const Problem problem = prepare_product(rehearsal, args);
    stack.push(plan::plan_json(problem, rehearsal.device(), forced_kernels()));
  }
}

}  // namespace mirgemm::ops
