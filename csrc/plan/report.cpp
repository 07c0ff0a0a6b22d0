#include "plan/report.h"

#include <cmath>
#include <initializer_list>
#include <utility>

namespace mirgemm::plan {
namespace {

// Names and obstacles hold no character that JSON would escape.
std::string text(const char* value) {
  return value == nullptr ? "null" : '"' + std::string(value) + '"';
}

std::string number(double value) { return std::to_string(std::llround(value)); }

void append(std::string& list, const std::string& item) {
  if (!list.empty()) list += ", ";
  list += item;
}

std::string numbers(std::initializer_list<int> values) {
  std::string list;
  for (const int value : values) append(list, number(value));
  return '[' + list + ']';
}

std::string object(std::initializer_list<std::pair<const char*, std::string>> fields) {
  std::string list;
  for (const auto& [key, value] : fields) append(list, text(key) + ": " + value);
  return '{' + list + '}';
}

template <typename Describe>
std::string all_candidates(Describe describe) {
  std::string list;
  for_each_candidate([&](const Candidate& candidate) { append(list, describe(candidate)); });
  return '[' + list + ']';
}

}  // namespace

std::string catalogue_json() {
  return all_candidates([](const Candidate& candidate) {
    const Kernel& kernel = candidate.kernel();
    return object({{"name", text(candidate.name().c_str())},
                   {"family", text(name_of(kernel.family))},
                   {"x", text(kernel.uses_tensor_cores() ? name_of(kernel.x) : nullptr)},
                   {"w", text(kernel.uses_tensor_cores() ? name_of(kernel.w) : nullptr)},
                   {"scaling", text(name_of(kernel.scaling))},
                   {"tile", numbers({kernel.tile.m, kernel.tile.n, kernel.tile.k})},
                   {"cluster", number(candidate.cluster())},
                   {"split_k", number(candidate.split_k)},
                   {"quantizes", kernel.quantizes ? "true" : "false"},
                   {"stages", number(stages(kernel))},
                   {"shared_bytes", number(shared_bytes(kernel))},
                   {"isa", text(kernel.is_cuda() ? nullptr : name_of(kernel.isa))}});
  });
}

std::string plan_json(const Problem& problem, const DeviceInfo& device,
                      const Shortlist& shortlist) {
  const auto verdict = [&](const Candidate& candidate) {
    const char* reason = obstacle(candidate, problem, device);
    return object(
        {{"name", text(candidate.name().c_str())},
         {"cycles",
          reason != nullptr ? "null" : number(lay_out(candidate, problem, device).cycles)},
         {"obstacle", text(reason)}});
  };
  const Plan plan = choose(problem, device, shortlist);
  return object({{"kernel", text(plan.candidate.name().c_str())},
                 {"cycles", number(plan.cycles)},
                 {"blocks", std::to_string(plan.blocks)},
                 {"candidates", all_candidates(verdict)}});
}

std::string empty_plan_json() {
  return object({{"kernel", "null"}, {"cycles", "0"}, {"blocks", "0"}, {"candidates", "[]"}});
}

}  // namespace mirgemm::plan
