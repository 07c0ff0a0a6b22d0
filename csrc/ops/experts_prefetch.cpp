#include "ops/experts_prefetch.h"

#include <algorithm>

#include "config/cost.h"

namespace mirgemm::ops {
namespace {

// Nothing is prefetched for a call that reads more, as the gaps then hardly count.
constexpr double kPrefetchedCallBytes = 40e6;

// What memory can deliver during each gap. Dispatch's share goes to the first stack first.
constexpr double kDispatchPrefetchBytes = 10e6;
constexpr double kGatingPrefetchBytes = 8e6;

double chosen_bytes(const Choices& choices, const Operand& w) {
  return choices.count() * real(w.values.rows) * real(w.values.cols);
}

// About `bytes` in all, in whole cache lines of each row.
WeightPrefetch prefetch_of(const Choices& choices, const Operand& w, double bytes) {
  constexpr int64_t kLineBytes = 128;
  const int64_t rows = choices.count() * w.values.rows;
  if (!w.has_aligned_rows() || rows > INT32_MAX) return {};
  const auto row_bytes =
      static_cast<int64_t>(std::clamp(bytes / real(rows), 0.0, real(w.values.cols)));
  return {.choices = choices,
          .w = w,
          .row_bytes = static_cast<uint32_t>(row_bytes - (row_bytes % kLineBytes)),
          .by_rows = Divisor(static_cast<uint32_t>(w.values.rows))};
}

}  // namespace

ExpertsPrefetch plan_prefetch(const Choices& choices, const Operand& first, const Operand& second,
                              const DeviceInfo& device) {
  const double first_bytes = chosen_bytes(choices, first);
  if (!device.runs_sm90 || first_bytes + chosen_bytes(choices, second) > kPrefetchedCallBytes) {
    return {};
  }
  return {.first_in_dispatch = prefetch_of(choices, first, kDispatchPrefetchBytes),
          .second_in_dispatch = prefetch_of(choices, second, kDispatchPrefetchBytes - first_bytes),
          .second_in_gating = prefetch_of(choices, second, kGatingPrefetchBytes)};
}

}  // namespace mirgemm::ops
