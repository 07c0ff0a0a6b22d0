// These passes cost little beside a CPU's products, so they are plain C++ for every processor.
#include "cpu/mixture.h"

#include <algorithm>
#include <numeric>
#include <span>

#include "cpu/workers.h"

namespace mirgemm::cpu {
namespace {

constexpr double kCyclesPerElement = 5;

// A stable counting sort. Each offset starts as its expert's first row, and ends as its end row.
void sort_choices(const Dispatch& dispatch) {
  const Choices& choices = dispatch.choices;
  const std::span offsets(dispatch.offsets, choices.experts);
  std::ranges::fill(offsets, 0);
  for (uint32_t choice = 0; choice < choices.count(); ++choice) {
    const uint32_t expert = choices.expert_of(choices.id(choice));
    if (expert != kNoExpert) ++offsets[expert];
  }
  std::exclusive_scan(offsets.begin(), offsets.end(), offsets.begin(), 0);
  for (uint32_t choice = 0; choice < choices.count(); ++choice) {
    const uint32_t expert = choices.expert_of(choices.id(choice));
    dispatch.rows[choice] = expert == kNoExpert ? kNoRow : offsets[expert]++;
  }
}

void copy_token(const Dispatch& dispatch, uint32_t token) {
  const Matrix& x = dispatch.x;
  const uint32_t top_k = dispatch.choices.top_k;
  for (uint32_t k = 0; k < top_k; ++k) {
    const int32_t row = dispatch.rows[(token * top_k) + k];
    if (row == kNoRow) continue;
    const float weight = dispatch.weights.data == nullptr ? 1.0F : dispatch.weights.at(token, k);
    for (int64_t col = 0; col < x.cols; ++col) {
      store_float(dispatch.values, x.dtype, (row * dispatch.row_stride) + col,
                  x.at(token, col) * weight);
    }
  }
}

}  // namespace

void dispatch(const Dispatch& dispatch, const Runtime& runtime) {
  sort_choices(dispatch);
  const double cycles =
      kCyclesPerElement * dispatch.choices.top_k * static_cast<double>(dispatch.x.cols);
  for_each_row(runtime, dispatch.x.rows, cycles,
               [&](int64_t token) { copy_token(dispatch, static_cast<uint32_t>(token)); });
}

void combine(const Combination& combination, const Runtime& runtime) {
  const int64_t cols = combination.products.cols;
  const double cycles = kCyclesPerElement * combination.top_k * static_cast<double>(cols);
  for_each_row(runtime, combination.tokens, cycles, [&](int64_t token) {
    for (int64_t col = 0; col < cols; ++col) {
      combination.sum_into_y(static_cast<uint32_t>(token), col);
    }
  });
}

}  // namespace mirgemm::cpu
