// One checked call of a product, as the planner and the kernels see it.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "core/activation.h"
#include "core/operand.h"
#include "core/quantization.h"
#include "core/routing.h"

namespace mirgemm {

enum class Accum : uint8_t { precise, fast, invariant };

// Of float32 operands: whether they may be rounded to TF32.
enum class Precision : uint8_t { fp32, tf32 };

enum class ActQuant : uint8_t { none, token, group, tensor, given };

// The float matrix, with any strides, that an FP8 x has yet to be made from.
struct XSource {
  ActQuant mode = ActQuant::none;
  Matrix values;
  ScaleRule rule;

  bool operator==(const XSource&) const = default;
};

// A further weight that takes the same x, with a result of y's type.
struct Sibling {
  Operand w;
  Bias bias;
  Output y;

  bool operator==(const Sibling&) const = default;
};

inline constexpr int kMostWeights = 3;  // in one launch

// What follows the bias in a fused product: y = activation(y) * up + residual.
struct Fusion {
  Activation activation = Activation::none;
  bool is_gated = false;  // the only sibling's product is `up`, and is not stored
  Matrix residual;        // may have no data

  // If y is e4m3, it gets a scale for each kFusedGroup columns of a row.
  ScaleRule rule;
  ScaleOutput y_scale;

  bool operator==(const Fusion&) const = default;
};

inline constexpr int kFusedGroup = 128;

// y[m, n] = sum over k of X[m, k] * W[n, k], plus bias[n].
//
// M and N are positive. K may be 0, and then neither operand has a scale.
//
// In fp8_mm, w is FP8 and the caller's memory, with any strides and alignment. x is FP8, or float
// with no scale, and always has aligned rows: the operator copies or converts it where needed.
//
// fp8_grouped_mm is fp8_mm with a routing. M counts the rows of all experts, and w, its scale and
// the bias describe the first expert's. Rows past the last expert's are zero in y.
//
// In tiled_mm, x and w are a and b: of one float type, with any strides, and with no scale or bias.
// There may be several such products, whose results follow one another in y.
//
// While `x_source` has a mode, x has sizes and a form of scale, but no data except a given scale.
// Only the planner and the kernels that quantize see such a problem.
//
// Only some kernels take siblings, so there may be no plan for them. With a fusion, the planner may
// choose a kernel that does not fuse. Such a plan is not for running, and says that a separate pass
// is faster. A routing's `sources` are an offer: unless the plan's kernel gathers, the rows have to
// be sorted.
struct Problem {
  Operand x;
  XSource x_source;
  Operand w;
  Bias bias;
  Output y;
  Accum accum = Accum::precise;
  Precision precision = Precision::fp32;
  int64_t batches = 1;
  Routing routing;
  int weights = 1;  // w and its siblings
  std::array<Sibling, kMostWeights - 1> siblings{};
  Fusion fusion;

  [[nodiscard]] MIRGEMM_HD bool has_fp8_weights() const { return is_fp8(w.values.dtype); }

  [[nodiscard]] MIRGEMM_HD int64_t m() const { return x.values.rows; }
  [[nodiscard]] MIRGEMM_HD int64_t n() const { return w.values.rows; }
  [[nodiscard]] MIRGEMM_HD int64_t k() const { return w.values.cols; }

  // Of one batch.
  [[nodiscard]] Matrix y_matrix() const { return Matrix::dense(y.data, y.dtype, m(), n()); }

  // The values of a float x, whether or not they are to be quantized.
  [[nodiscard]] Matrix& float_x() {
    return x_source.mode == ActQuant::none ? x.values : x_source.values;
  }

  [[nodiscard]] Sibling weight(int index) const {
    return index == 0 ? Sibling{.w = w, .bias = bias, .y = y} : siblings.at(index - 1);
  }

  // The product with one of the weights alone.
  [[nodiscard]] Problem only(int index) const {
    Problem alone = *this;
    const Sibling own = weight(index);
    alone.w = own.w;
    alone.bias = own.bias;
    alone.y = own.y;
    alone.weights = 1;
    return alone;
  }

  // The product with w's rows from `first` on, if a block of its scale starts there. y stays as it
  // is.
  [[nodiscard]] std::optional<Problem> with_w_rows(int64_t first, int64_t rows) const {
    const auto move = [](const void*& data, DType dtype, int64_t elements) {
      if (data != nullptr) data = static_cast<const uint8_t*>(data) + (elements * bytes_of(dtype));
    };
    Problem part = *this;
    auto& [values, scale, batch_stride] = part.w;
    if (scale.block_rows != kWhole && first % scale.block_rows != 0) return std::nullopt;
    move(values.data, values.dtype, first * values.row_stride);
    move(scale.data, scale.dtype, first / scale.block_rows * scale.row_stride);
    move(part.bias.data, bias.dtype, first * bias.stride);
    values.rows = rows;
    return part;
  }

  // The rows of all weights.
  [[nodiscard]] int64_t total_n() const {
    int64_t rows = n();
    for (int index = 1; index < weights; ++index) rows += siblings.at(index - 1).w.values.rows;
    return rows;
  }

  [[nodiscard]] bool is_fused() const {
    return fusion.activation != Activation::none || fusion.is_gated ||
           fusion.residual.data != nullptr || is_fp8(y.dtype);
  }

  [[nodiscard]] MIRGEMM_HD bool scales_vary_along_k() const {
    return x.scale.varies_along_k() || w.scale.varies_along_k();
  }

  [[nodiscard]] MIRGEMM_HD bool scales_hold_for(int width) const {
    return x.scale.holds_for(width) && w.scale.holds_for(width);
  }

  bool operator==(const Problem&) const = default;
};

}  // namespace mirgemm
