#include "cpu/tasks.h"

#include "cpu/experts.h"

namespace mirgemm::cpu {
namespace {

Problem product_of_batch(Problem problem, int64_t batch) {
  const int64_t y_bytes = problem.m() * problem.n() * bytes_of(problem.y.dtype);
  problem.x.values = problem.x.values_of(batch);
  problem.w.values = problem.w.values_of(batch);
  problem.y.data = static_cast<uint8_t*>(problem.y.data) + (batch * y_bytes);
  problem.batches = 1;
  return problem;
}

// Rows keep their numbers, as a block of x's scale may span several experts.
Problem product_of_expert(Problem problem, int64_t expert) {
  problem.x.scale = of_expert(problem.x.scale, expert);
  problem.w = {.values = problem.w.values_of(expert), .scale = of_expert(problem.w.scale, expert)};
  problem.bias = of_expert(problem.bias, expert);
  problem.routing = {};
  return problem;
}

}  // namespace

Tasks::Tasks(const Problem& problem, Extent tile)
    : problem_(&problem), tiling_(Tiling::cover({.rows = problem.m(), .cols = problem.n()}, tile)) {
  for (int64_t expert = 0; expert < problem.routing.experts; ++expert) {
    const Interval rows = rows_of(problem.routing, expert);
    for (int64_t row = rows.begin; row < rows.end; row += tile.rows) {
      bands_.push_back({.expert = expert, .rows = rows.piece(row, tile.rows)});
    }
  }
}

int64_t Tasks::count() const {
  if (problem_->routing.exists()) return std::ssize(bands_) * tiling_.grid.cols;
  return problem_->batches * tiling_.count();
}

Task Tasks::task(int64_t index) const {
  const Interval cols = tiling_.cols_of(index);
  if (problem_->routing.exists()) {
    const Band& band = bands_[index / tiling_.grid.cols];
    return {.product = product_of_expert(*problem_, band.expert), .rows = band.rows, .cols = cols};
  }
  return {.product = product_of_batch(*problem_, index / tiling_.count()),
          .rows = tiling_.rows_of(index % tiling_.count()),
          .cols = cols};
}

}  // namespace mirgemm::cpu
