#include "explain/advice.h"

#include <cmath>
#include <span>
#include <utility>

#include "config/name.h"
#include "explain/remedies.h"
#include "explain/text.h"
#include "plan/planner.h"

namespace mirgemm::explain {
namespace {

// A smaller gain is within the cost model's error.
constexpr double kLeastSpeedup = 1.1;

struct Trial {
  Problem problem;
  Plan plan;
};

Trial try_out(Problem problem, const DeviceInfo& device, std::span<const Remedy> changes) {
  for (const Remedy& change : changes) change.apply(problem);
  return {.problem = problem, .plan = plan::choose(problem, device, plan::Shortlist::all())};
}

// A change may also just leave the same kernel less to do, which is no news.
bool frees_a_faster_kernel(const Trial& before, const Trial& after, const DeviceInfo& device) {
  const Candidate& faster = after.plan.candidate;
  const bool was_ruled_out = plan::obstacle(faster, before.problem, device) != nullptr ||
                             (before.problem.accum == Accum::invariant &&
                              !plan::sum_alike(faster.kernel(), before.plan.candidate.kernel()));
  return was_ruled_out && before.plan.cycles > kLeastSpeedup * after.plan.cycles;
}

// A kernel may have several obstacles, so that no change helps on its own. Hence this makes them
// all, and then takes back each that the rest can do without, the most drastic first.
std::vector<Remedy> needed(std::vector<Remedy> changes, const Trial& start,
                           const DeviceInfo& device) {
  for (auto index = std::ssize(changes); index-- > 0;) {
    std::vector<Remedy> others = changes;
    others.erase(others.begin() + index);
    if (!frees_a_faster_kernel(try_out(start.problem, device, others),
                               try_out(start.problem, device, changes), device)) {
      changes = std::move(others);
    }
  }
  return changes;
}

}  // namespace

std::vector<std::string> advice(const Problem& problem, const DeviceInfo& device) {
  std::vector<std::string> sentences;
  const Trial start = try_out(problem, device, {});
  Trial best = start;
  // A drastic change can make a mild one needless, so the mild ones are offered without it first.
  std::vector<Remedy> open;
  for (Remedy& remedy : remedies(problem, device)) {
    open.push_back(std::move(remedy));
    const std::vector<Remedy> changes = needed(open, best, device);
    const Trial trial = try_out(best.problem, device, changes);
    if (!frees_a_faster_kernel(best, trial, device)) continue;

    for (const Remedy& change : changes) {
      sentences.push_back(change.advice);
      std::erase_if(open, [&](const Remedy& other) { return other.advice == change.advice; });
    }
    const double speedup = std::round(10 * start.plan.cycles / trial.plan.cycles) / 10;
    sentences.push_back(words(
        sentences.size() > 1 ? "With the changes above, " : "With that change, ",
        name_of(trial.plan.candidate), " would run, an estimated ", speedup, " times as fast."));
    best = trial;
  }
  return sentences;
}

}  // namespace mirgemm::explain
