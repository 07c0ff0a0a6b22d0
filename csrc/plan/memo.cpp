#include "plan/memo.h"

#include <unordered_map>

namespace mirgemm::plan {
namespace {

// The planner gets no more than this to see, so equal questions have equal answers.
struct Question {
  Problem problem;
  DeviceInfo device;

  bool operator==(const Question&) const = default;
};

// Keeps only whether the address is null, and its alignment.
void forget(const void*& address) {
  if (address != nullptr) address = stand_in_address(reinterpret_cast<uintptr_t>(address));
}

void forget(Operand& operand) {
  forget(operand.values.data);
  forget(operand.scale.data);
}

Problem without_addresses(Problem problem) {
  forget(problem.x);
  forget(problem.w);
  for (Sibling& sibling : problem.siblings) {
    forget(sibling.w);
    forget(sibling.bias.data);
    sibling.y.data = nullptr;
  }
  forget(problem.fusion.residual.data);
  problem.fusion.y_scale.data = nullptr;
  forget(problem.x_source.values.data);
  forget(problem.bias.data);
  problem.routing.offsets = nullptr;
  if (problem.routing.sources != nullptr)
    problem.routing.sources = static_cast<const int32_t*>(stand_in_address(0));
  problem.y.data = nullptr;
  return problem;
}

// Few calls of one size differ in anything else.
struct HashOfSizes {
  size_t operator()(const Question& question) const {
    constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
    const Problem& problem = question.problem;
    uint64_t hash = 0;
    for (const int64_t size : {problem.m(), problem.n(), problem.k()}) {
      hash = (hash + size) * kGoldenRatio;
    }
    return hash;
  }
};

}  // namespace

std::optional<Plan> find_or_recall(const Problem& problem, const DeviceInfo& device) {
  constexpr size_t kMostAnswers = 2048;  // a few megabytes
  thread_local std::unordered_map<Question, std::optional<Plan>, HashOfSizes> answers;

  const Question question{.problem = without_addresses(problem), .device = device};
  if (const auto known = answers.find(question); known != answers.end()) return known->second;
  if (answers.size() == kMostAnswers) answers.clear();
  const std::optional<Plan> plan = find(question.problem, device, Shortlist::all());
  answers.emplace(question, plan);
  return plan;
}

}  // namespace mirgemm::plan
