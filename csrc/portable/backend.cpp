#include "portable/backend.h"

#include "portable/params.h"

namespace mirgemm::portable {
namespace {

// Visits the translation unit that holds a kernel.
template <typename Visit>
auto visit_unit(const Kernel& kernel, const Visit& visit) {
  using enum Family;
  using enum Scaling;
  if (kernel.family == portable_fma) return visit(Unit<portable_fma, k_loop>{});
  if (kernel.family == portable_stream) return visit(Unit<portable_stream, k_loop>{});
  if (kernel.scaling == none) return visit(Unit<portable_mma, none>{});
  if (kernel.scaling == epilogue) return visit(Unit<portable_mma, epilogue>{});
  return visit(Unit<portable_mma, k_loop>{});
}

}  // namespace

void multiply(const Problem& problem, const Plan& plan, const Runtime& runtime) {
  const Params params(problem, plan);
  visit_unit(plan.candidate.kernel(), [&](auto unit) { unit.launch(params, plan, runtime); });
}

int blocks_per_sm(int kernel_id) {
  return visit_unit(kKernels.at(kernel_id),
                    [&](auto unit) { return unit.blocks_per_sm(kernel_id); });
}

}  // namespace mirgemm::portable
