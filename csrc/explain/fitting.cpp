#include "explain/fitting.h"

#include <map>
#include <sstream>
#include <stdexcept>
#include <vector>

#include "config/cost.h"
#include "config/name.h"
#include "explain/text.h"
#include "plan/planner.h"

namespace mirgemm::explain {
namespace {

std::string field(const std::string& name, const std::string& value) {
  return json::text(name) + ": " + value;
}

std::string object_of(const std::vector<std::string>& fields) {
  return '{' + json::joined(fields) + '}';
}

const std::map<std::string, Candidate>& candidates_by_name() {
  static const auto table = [] {
    std::map<std::string, Candidate> named;
    for (const Candidate& candidate : plan::Shortlist::all().candidates()) {
      named.emplace(name_of(candidate), candidate);
    }
    return named;
  }();
  return table;
}

std::string slopes_of(const Candidate& candidate, const Problem& problem,
                      const DeviceInfo& device) {
  constexpr double kStep = 1e-4;
  const auto estimate = [&] {
    const Plan plan = candidate.backend->lay_out(candidate, problem, device);
    return plan.cycles - plan.skew_cycles;
  };
  const double cycles = estimate();
  std::vector<std::string> slopes;
  for (Fitted* constant : Fitted::all()) {
    const double value = *constant;
    constant->set(value * (1 + kStep));
    const double slope = (estimate() - cycles) / kStep;
    constant->set(value);
    if (slope != 0) slopes.push_back(field(constant->name(), words(slope)));
  }
  return json::object({{"cycles", words(cycles)}, {"slopes", object_of(slopes)}});
}

}  // namespace

std::string constants_json() {
  std::vector<std::string> fields;
  for (const Fitted* constant : Fitted::all()) {
    fields.push_back(field(constant->name(), words(double{*constant})));
  }
  return object_of(fields);
}

void set_constant(const std::string& name, double value) {
  for (Fitted* constant : Fitted::all()) {
    if (constant->name() == name) return constant->set(value);
  }
  throw std::runtime_error("mirgemm: the cost model has no constant named " + name);
}

std::string slopes_json(const Problem& problem, const DeviceInfo& device,
                        const std::string& names) {
  std::vector<std::string> fields;
  std::istringstream list(names);
  for (std::string name; list >> name;) {
    const auto found = candidates_by_name().find(name);
    if (found == candidates_by_name().end()) continue;
    if (plan::obstacle(found->second, problem, device) != nullptr) continue;
    fields.push_back(field(name, slopes_of(found->second, problem, device)));
  }
  return object_of(fields);
}

}  // namespace mirgemm::explain
