// These passes cost little beside a CPU's products, so they are plain C++ for every processor.
#include "cpu/fused.h"

#include <array>
#include <cmath>
#include <numeric>
#include <span>

#include "cpu/workers.h"
#include "epilogue/activation.h"

namespace mirgemm::cpu {
namespace {

constexpr double kCyclesPerElement = 20;

double row_cycles(const Matrix& x) { return kCyclesPerElement * static_cast<double>(x.cols); }

void gate_row(const Gating& gating, int64_t row, const Output& y) {
  if (gating.leaves_out(row)) return;
  const int64_t cols = gating.x.cols;
  const Clamp& clamp = gating.clamp;
  for (int64_t col = 0; col < cols; ++col) {
    std::array activated{clamp.of_gate(gating.x.at(row, col))};
    epilogue::activate_all(gating.activation, activated);
    float value = activated[0];
    if (gating.up.data != nullptr) {
      const float up = gating.up.at(row, col);
      value *= clamp.exists() ? clamp.of_up(up) : up;
    }
    if (gating.residual.data != nullptr) value += gating.residual.at(row, col);
    store_float(y.data, y.dtype, (row * cols) + col, value);
  }
}

float input_at(const Normalization& problem, int64_t row, int64_t col) {
  const float x = problem.x.at(row, col);
  if (problem.residual.data == nullptr) return x;
  const int64_t index = (row * problem.x.cols) + col;
  store_float(problem.sum.data, problem.sum.dtype, index, x + problem.residual.at(row, col));
  return load_float(problem.sum.data, problem.sum.dtype, index);
}

// The sums run in float64, as one float32 accumulator would lose digits in a long row.
void normalize_row(const Normalization& problem, int64_t row, std::span<float> values) {
  const int64_t cols = problem.x.cols;
  for (int64_t col = 0; col < cols; ++col) values[col] = input_at(problem, row, col);

  const auto count = static_cast<double>(cols);
  const double mean =
      problem.norm == Norm::layer ? std::accumulate(values.begin(), values.end(), 0.0) / count : 0;
  double squares = 0;
  for (const float value : values) squares += (value - mean) * (value - mean);
  const double inverse_deviation = 1 / std::sqrt((squares / count) + problem.eps);

  const int64_t batch = row / problem.batch_rows;
  for (int64_t col = 0; col < cols; ++col) {
    auto value = static_cast<float>((values[col] - mean) * inverse_deviation);
    if (problem.weight.data != nullptr) {
      value *= problem.weight.at(batch, col) + problem.weight_offset;
    }
    if (problem.bias.data != nullptr) value += problem.bias.at(batch, col);
    values[col] = value;
  }
}

}  // namespace

void evaluate(const Gating& gating, const Output& y, const Runtime& runtime) {
  for_each_row(runtime, gating.x.rows, row_cycles(gating.x),
               [&](int64_t row) { gate_row(gating, row, y); });
}

void evaluate(const Normalization& normalization, const Output& y, const Runtime& runtime) {
  const auto cols = static_cast<size_t>(normalization.x.cols);
  for_each_row(runtime, normalization.x.rows, row_cycles(normalization.x), [&](int64_t row) {
    normalize_row(normalization, row, {static_cast<float*>(y.data) + (row * cols), cols});
  });
}

}  // namespace mirgemm::cpu
