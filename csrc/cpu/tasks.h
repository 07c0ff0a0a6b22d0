// Hands the tiles of all of a call's products to threads. A call has one product, a batch of them,
// or one for each expert that has rows.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "core/problem.h"
#include "core/runtime.h"
#include "cpu/tiling.h"
#include "cpu/workers.h"

namespace mirgemm::cpu {

// y[rows, cols] of a product that has neither batches nor experts.
struct Task {
  Problem product;
  Interval rows;
  Interval cols;
};

class Tasks {
 public:
  Tasks(const Problem& problem, Extent tile);

  [[nodiscard]] int64_t count() const;

  // Calls visit(worker, task) for every task, from at most `workers` threads.
  template <typename Visit>
  void for_each(const Runtime& runtime, int64_t workers, const Visit& visit) const {
    std::atomic<int64_t> next = 0;
    share_out(runtime, workers, count(), [&](int64_t worker, Interval share) {
      if (problem_->routing.exists()) {
        // Experts differ in height, so equal shares of their tiles would be unequal work.
        for (int64_t index = next++; index < count(); index = next++) visit(worker, task(index));
      } else {
        for (int64_t index = share.begin; index < share.end; ++index) visit(worker, task(index));
      }
    });
  }

 private:
  // One row of an expert's tiles.
  struct Band {
    int64_t expert = 0;
    Interval rows;
  };

  [[nodiscard]] Task task(int64_t index) const;

  const Problem* problem_;
  Tiling tiling_;
  std::vector<Band> bands_;
};

}  // namespace mirgemm::cpu
