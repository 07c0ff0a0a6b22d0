#include "plan/report.h"

#include <vector>

#include "plan/text.h"

namespace mirgemm::plan {
namespace {

using namespace json;

template <typename Describe>
std::string all_candidates(Describe describe) {
  std::vector<std::string> items;
  for_each_candidate([&](const Candidate& candidate) { items.push_back(describe(candidate)); });
  return array(items);
}

}  // namespace

std::string catalogue_json() {
  return all_candidates([](const Candidate& candidate) {
    const Kernel& kernel = candidate.kernel();
    return object(
        {{"name", text(candidate.name())},
         {"family", text(name_of(kernel.family))},
         {"x", text_or_null(kernel.uses_tensor_cores() ? name_of(kernel.x) : nullptr)},
         {"w", text_or_null(kernel.uses_tensor_cores() ? name_of(kernel.w) : nullptr)},
         {"scaling", text(name_of(kernel.scaling))},
         {"tile", array({number(kernel.tile.m), number(kernel.tile.n), number(kernel.tile.k)})},
         {"cluster", number(candidate.cluster())},
         {"split_k", number(candidate.split_k)},
         {"quantizes", boolean(kernel.quantizes)},
         {"grouped", boolean(kernel.grouped)},
         {"bf16x3", boolean(kernel.bf16x3)},
         {"aligns", boolean(kernel.aligns)},
         {"is_fast", boolean(kernel.is_fast)},
         {"is_fine", boolean(kernel.is_fine())},
         {"stages", number(stages(kernel))},
         {"shared_bytes", number(shared_bytes(kernel))},
         {"isa", text_or_null(kernel.is_cuda() ? nullptr : name_of(kernel.isa))}});
  });
}

std::string plan_json(const Problem& problem, const DeviceInfo& device,
                      const Shortlist& shortlist) {
  const auto verdict = [&](const Candidate& candidate) {
    const char* reason = obstacle(candidate, problem, device);
    return object(
        {{"name", text(candidate.name())},
         {"cycles",
          reason != nullptr ? "null" : number(lay_out(candidate, problem, device).cycles)},
         {"obstacle", text_or_null(reason)}});
  };
  const Plan plan = choose(problem, device, shortlist);
  return object({{"kernel", text(plan.candidate.name())},
                 {"cycles", number(plan.cycles)},
                 {"blocks", std::to_string(plan.blocks)},
                 {"candidates", all_candidates(verdict)}});
}

std::string empty_plan_json() {
  return object({{"kernel", "null"}, {"cycles", "0"}, {"blocks", "0"}, {"candidates", "[]"}});
}

}  // namespace mirgemm::plan
