#include "plan/memo.h"

#include <array>
#include <optional>
#include <vector>

namespace mirgemm::plan {
namespace {

// The planner gets no more than this to see, so equal questions have equal answers.
struct Question {
  Problem problem;
  DeviceInfo device;

  bool operator==(const Question&) const = default;
};

struct Entry {
  Question question;
  Plan plan;
};

// Keeps only whether the address is null, and its alignment.
void forget(const void*& address) {
  if (address != nullptr) address = stand_in_address(reinterpret_cast<uintptr_t>(address));
}

Problem without_addresses(Problem problem) {
  for (Operand* operand : {&problem.x, &problem.w}) {
    forget(operand->values.data);
    forget(operand->scale.data);
  }
  forget(problem.x_source.values.data);
  forget(problem.bias.data);
  problem.y.data = nullptr;
  return problem;
}

constexpr int kIndexBits = 7;

size_t index_of(const Problem& problem) {
  constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
  uint64_t hash = 0;
  for (const int64_t size : {problem.m(), problem.n(), problem.k()}) {
    hash = (hash + size) * kGoldenRatio;
  }
  return hash >> (64 - kIndexBits);
}

}  // namespace

Plan choose_or_recall(const Problem& problem, const DeviceInfo& device) {
  thread_local std::vector<std::optional<Entry>> entries(size_t{1} << kIndexBits);
  const Question question{.problem = without_addresses(problem), .device = device};
  std::optional<Entry>& entry = entries[index_of(problem)];
  if (!entry || entry->question != question) {
    entry = Entry{.question = question, .plan = choose(question.problem, device, Shortlist::all())};
  }
  return entry->plan;
}

}  // namespace mirgemm::plan
