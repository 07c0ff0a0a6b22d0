// Both results are made by quantize, from views of x.
#include "cpu/dual_quantize.h"

#include <algorithm>
#include <cstring>

#include "cpu/launch.h"
#include "epilogue/swiglu.h"

namespace mirgemm::cpu {
namespace {

Matrix rows_of(Matrix matrix, int64_t begin, int64_t end) {
  matrix.data = matrix.row_data(begin);
  matrix.rows = end - begin;
  return matrix;
}

// The problem's matrices end to end, with their rows gathered.
Matrix dense_copy(const DualQuantizeProblem& problem, Runtime& runtime) {
  const int64_t rows = problem.matrices * problem.rows;
  const int64_t cols = problem.cols();
  auto* values = static_cast<float*>(runtime.scratch(rows * cols * bytes_of(DType::f32)));
  runtime.parallel_for(rows, [&](int64_t row) {
    const Matrix x = problem.x.values_of(row / problem.rows);
    const int64_t source = problem.source_row(row % problem.rows);
    for (int64_t col = 0; col < cols; ++col) {
      values[(row * cols) + col] = source < 0 ? 0 : x.at(source, col);
    }
  });
  return Matrix::dense(values, DType::f32, rows, cols);
}

// Matrices of `matrix_rows` rows each, into `out`.
QuantizeProblem describe(const Matrix& x, int64_t matrix_rows, Granularity granularity,
                         const DualOutput& out) {
  const auto rows = static_cast<int32_t>(x.rows);
  const auto cols = static_cast<int32_t>(x.cols);
  const bool is_whole = granularity == Granularity::tensor;
  const auto height = is_whole ? rows : static_cast<int32_t>(matrix_rows);
  const int32_t block_rows = granularity == Granularity::block ? std::min(kStepRows, height) : 1;
  QuantizeProblem problem;
  problem.x = x;
  problem.groups = {
      .rows = rows,
      .cols = cols,
      .matrix_rows = height,
      .block_rows = is_whole ? rows : block_rows,
      .block_cols = is_whole || granularity == Granularity::row ? cols : std::min(kStepRows, cols)};
  problem.computed = {.data = out.scales, .row_stride = problem.groups.grid_cols()};
  problem.q = out.codes;
  problem.q_row_stride = out.pitch;
  return problem;
}

QuantizeProblem with_scale(QuantizeProblem problem, const float* scale) {
  problem.given = {.data = scale};
  problem.computed = {};
  return problem;
}

// For some rows of one matrix. `out` starts at their first step, and at its scales.
void quantize_transposed(const Matrix& x, Granularity granularity, DualOutput out, CpuIsa isa,
                         Runtime& runtime) {
  const bool by_step = granularity == Granularity::group || granularity == Granularity::block;
  const int64_t length = by_step ? kStepRows : x.rows;
  for (int64_t row = 0; row < x.rows; row += length) {
    const Matrix part = rows_of(x, row, std::min(row + length, x.rows)).transposed();
    const QuantizeProblem problem = describe(part, part.rows, granularity, out);
    quantize(granularity == Granularity::tensor ? with_scale(problem, out.scales) : problem, isa,
             runtime);
    out.codes += length;
    out.scales += problem.groups.count();
  }
}

// Where the scales of an expert, or of a matrix, begin.
int64_t first_scale(const DualQuantizeProblem& problem, int64_t expert, int64_t step) {
  switch (problem.granularity) {
    case Granularity::tensor: return 0;
    case Granularity::row: return expert * problem.cols();
    case Granularity::group: return step * problem.cols();
    default: return step * ceil_div(problem.cols(), kStepRows);
  }
}

void quantize_as_is(const DualQuantizeProblem& problem, const Matrix& x, CpuIsa isa,
                    Runtime& runtime) {
  DualOutput out = problem.as_is;
  const bool is_whole = problem.granularity == Granularity::tensor;
  float* const scale_t = problem.transposed.scales;
  if (out.codes == nullptr) {
    if (!is_whole) return;
    // The transpose needs only the scale.
    out.codes = static_cast<uint8_t*>(runtime.scratch(x.rows * out.pitch));
    out.scales = scale_t;
  }
  std::memset(out.codes, 0, x.rows * out.pitch);
  const QuantizeProblem part = describe(x, problem.rows, problem.granularity, out);
  quantize(problem.given != nullptr ? with_scale(part, problem.given) : part, isa, runtime);
  if (problem.given != nullptr) *out.scales = *problem.given;
  if (is_whole && scale_t != nullptr) *scale_t = *out.scales;
}

// One row of the dense matrices that the problem's results quantize.
void compute_row(const SwigluProblem& problem, int64_t row, const std::array<void*, 2>& values) {
  const float weight = problem.weight_of(row);
  const auto store = [&](int result, int64_t col, float value) {
    const int64_t at = (row * problem.results.at(result).cols()) + col;
    store_float(values.at(result), problem.gate.dtype, at, value * weight);
  };
  const int of_up = problem.is_merged() ? 0 : 1;
  const int64_t up_start = problem.is_merged() ? problem.tiles() * kStepRows : 0;
  for (int64_t tile = 0; tile < problem.tiles(); ++tile) {
    const int64_t end = std::min((tile + 1) * kStepRows, problem.gate.cols);
    float term = 0;
    for (int64_t col = tile * kStepRows; col < end; ++col) {
      const float up = problem.up.at(row, col);
      const epilogue::Swiglu swiglu(problem.gate.at(row, col), up);
      if (problem.grad.data == nullptr) {
        store(0, col, swiglu.value());
        continue;
      }
      const float grad = problem.grad.at(row, col);
      store(0, col, swiglu.grad_of_gate(grad));
      store(of_up, up_start + col, swiglu.grad_of_up(grad));
      if (problem.recomputes()) store(1, col, swiglu.value());
      term += swiglu.grad_of_up(grad) * up;
    }
    if (problem.is_merged()) problem.weight_terms[(tile * problem.gate.rows) + row] = term;
  }
}

}  // namespace

void quantize_dual(const DualQuantizeProblem& problem, CpuIsa isa, Runtime& runtime) {
  const bool is_one_view = problem.matrices == 1 && problem.index == nullptr;
  const Matrix x = is_one_view ? problem.x.values : dense_copy(problem, runtime);
  quantize_as_is(problem, x, isa, runtime);

  const DualOutput& out = problem.transposed;
  if (out.codes == nullptr) return;
  const int64_t matrix_bytes = x.cols * out.pitch;
  std::memset(out.codes, 0, problem.matrices * matrix_bytes);
  if (problem.routing.exists()) {  // an expert, or a step, may have no rows
    std::fill_n(out.scales, first_scale(problem, problem.routing.experts, problem.steps()),
                kSmallestScale);
  }
  for (int64_t matrix = 0; matrix < problem.matrices; ++matrix) {
    const Matrix own = rows_of(x, matrix * problem.rows, (matrix + 1) * problem.rows);
    ExpertSpan span;
    for (int64_t expert = 0; expert < std::max<int64_t>(problem.routing.experts, 1); ++expert) {
      span.advance(problem.routing, problem.rows);
      const int64_t step = (matrix * problem.steps()) + span.step_begin;
      const DualOutput part{
          .codes = out.codes + (matrix * matrix_bytes) + (int64_t{span.step_begin} * kStepRows),
          .pitch = out.pitch,
          .scales = out.scales + first_scale(problem, matrix + expert, step)};
      quantize_transposed(rows_of(own, span.row_begin, span.row_end), problem.granularity, part,
                          isa, runtime);
    }
  }
}

void quantize_dual(const SwigluProblem& problem, CpuIsa isa, Runtime& runtime) {
  const Matrix& gate = problem.gate;
  std::array<void*, 2> values{};
  for (int index = 0; index < problem.result_count(); ++index) {
    const int64_t bytes = gate.rows * problem.results.at(index).cols() * bytes_of(gate.dtype);
    values.at(index) = std::memset(runtime.scratch(bytes), 0, bytes);
  }
  runtime.parallel_for(gate.rows, [&](int64_t row) { compute_row(problem, row, values); });
  for (int index = 0; index < problem.result_count(); ++index) {
    DualQuantizeProblem result = problem.results.at(index);
    result.x.values = Matrix::dense(values.at(index), gate.dtype, gate.rows, result.cols());
    quantize_dual(result, isa, runtime);
  }
}

}  // namespace mirgemm::cpu
