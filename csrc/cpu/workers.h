// Shares a call's work among threads.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/runtime.h"

namespace mirgemm::cpu {

// The indices [begin, end).
struct Interval {
  int64_t begin = 0;
  int64_t end = 0;

  [[nodiscard]] constexpr int64_t size() const { return end - begin; }

  // The piece that starts at `first` and holds at most `limit` indices.
  [[nodiscard]] constexpr Interval piece(int64_t first, int64_t limit) const {
    return {.begin = first, .end = std::min(end, first + limit)};
  }
};

// One of `parts` consecutive shares of [0, items), whose sizes differ by at most one.
constexpr Interval share_of(int64_t items, int64_t part, int64_t parts) {
  const int64_t first = (part * (items / parts)) + std::min(part, items % parts);
  return {.begin = first, .end = first + (items / parts) + (part < items % parts ? 1 : 0)};
}

// Waking a thread takes microseconds, so one is not woken for less work than this.
inline constexpr double kMinWorkerCycles = 20'000;

// How many threads are worth using for work that would take one of them about `cycles`.
inline int64_t workers_for(double cycles, const Runtime& runtime) {
  const auto threads = static_cast<double>(runtime.threads());
  return static_cast<int64_t>(std::max(1.0, std::min(cycles / kMinWorkerCycles, threads)));
}

// Runs body(worker, share) for each worker's share of [0, items). No share is empty, and a lone
// worker is the calling thread.
template <typename Body>
void share_out(const Runtime& runtime, int64_t workers, int64_t items, const Body& body) {
  const int64_t busy = std::min(workers, items);
  if (busy == 1) {
    body(0, Interval{.end = items});
  } else {
    runtime.parallel_for(busy,
                         [&](int64_t worker) { body(worker, share_of(items, worker, busy)); });
  }
}

// Runs body(row) for each row, on as many threads as are worth waking.
template <typename Body>
void for_each_row(const Runtime& runtime, int64_t rows, double row_cycles, const Body& body) {
  const int64_t workers = workers_for(row_cycles * static_cast<double>(rows), runtime);
  share_out(runtime, workers, rows, [&](int64_t /*worker*/, Interval share) {
    for (int64_t row = share.begin; row < share.end; ++row) body(row);
  });
}

}  // namespace mirgemm::cpu
