#include "explain/report.h"

#include <vector>

#include "config/name.h"
#include "explain/text.h"
#include "sm90/layout.h"

namespace mirgemm::explain {
namespace {

using namespace json;

template <typename Describe>
std::string all_candidates(Describe describe) {
  std::vector<std::string> items;
  for (const Candidate& candidate : plan::Shortlist::all().candidates()) {
    items.push_back(describe(candidate));
  }
  return array(items);
}

}  // namespace

std::string catalogue_json() {
  return all_candidates([](const Candidate& candidate) {
    const Kernel& kernel = candidate.kernel();
    const Resources block = candidate.backend->resources(candidate);
    return object(
        {{"name", text(name_of(candidate))},
         {"family", text(name_of(kernel.family))},
         {"x", text_or_null(kernel.uses_tensor_cores() ? name_of(kernel.x) : nullptr)},
         {"w", text_or_null(kernel.uses_tensor_cores() ? name_of(kernel.w) : nullptr)},
         {"scaling", text(name_of(kernel.scaling))},
         {"tile", array({number(kernel.tile.m), number(kernel.tile.n), number(kernel.tile.k)})},
         {"cluster", number(candidate.cluster())},
         {"split_k", number(candidate.split_k)},
         {"is_stream_k", boolean(candidate.is_stream_k)},
         {"quantizes", boolean(kernel.quantizes())},
         {"resident_k",
          number(kernel.is_hopper()
                     ? sm90::layout_of(candidate).mainloop.resident_steps * kernel.tile.k
                     : 0)},
         {"takes_siblings", boolean(kernel.takes_siblings())},
         {"gathers", boolean(kernel.gathers())},
         {"fuses", boolean(kernel.fuses())},
         {"is_gated", boolean(kernel.is_gated())},
         {"grouped", boolean(kernel.is_grouped())},
         {"bf16x3", boolean(kernel.is_bf16x3())},
         {"aligns", boolean(kernel.aligns())},
         {"w_is_transposed", boolean(kernel.w_is_transposed)},
         {"is_fast", boolean(kernel.is_fast())},
         {"is_fine", boolean(kernel.is_fine())},
         {"stages", number(block.stages)},
         {"shared_bytes", number(block.shared_bytes)},
         {"isa", text_or_null(kernel.is_cpu() ? name_of(kernel.isa) : nullptr)}});
  });
}

std::string plan_json(const Problem& problem, const DeviceInfo& device,
                      const plan::Shortlist& shortlist) {
  const auto verdict = [&](const Candidate& candidate) {
    const char* reason = plan::obstacle(candidate, problem, device);
    return object(
        {{"name", text(name_of(candidate))},
         {"cycles", reason != nullptr
                        ? "null"
                        : number(candidate.backend->lay_out(candidate, problem, device).cycles)},
         {"obstacle", text_or_null(reason)},
         {"suits", boolean(candidate.backend->suits(candidate, device))}});
  };
  const Plan plan = plan::choose(problem, device, shortlist);
  return object({{"kernel", text(name_of(plan.candidate))},
                 {"cycles", number(plan.cycles)},
                 {"blocks", std::to_string(plan.blocks)},
                 {"candidates", all_candidates(verdict)}});
}

std::string empty_plan_json() {
  return object({{"kernel", "null"}, {"cycles", "0"}, {"blocks", "0"}, {"candidates", "[]"}});
}

}  // namespace mirgemm::explain
