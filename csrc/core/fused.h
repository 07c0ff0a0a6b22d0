// The passes before and after a product. Each describes a matrix of float32 values, which a back
// end computes and then rounds to an Output, or quantizes to an Fp8Output.
//
// Their operands are float matrices that are not empty, with any strides. One without data is
// absent.
#pragma once

#include <cstdint>

#include "core/activation.h"
#include "core/operand.h"
#include "core/quantization.h"

namespace mirgemm {

// activation(x) * up + residual. An Output may be the memory of a contiguous x of its type.
struct Gating {
  Matrix x;
  Matrix up{};
  Matrix residual{};
  Activation activation = Activation::none;

  // For an expert block.
  Clamp clamp{};                       // only with `up`
  const int32_t* live_rows = nullptr;  // if given, rows from this number on are left out

  [[nodiscard]] MIRGEMM_HD bool leaves_out(int64_t row) const {
    return live_rows != nullptr && row >= *live_rows;
  }
};

enum class Norm : uint8_t { rms, layer };

// norm(x + residual) * (weight + weight_offset) + bias, along each row. With a residual, the sum is
// first rounded to x's type, and written to `sum`.
struct Normalization {
  Matrix x;
  Matrix residual{};
  Output sum{};
  Matrix weight{};  // each of its rows, and of the bias, serves `batch_rows` rows of x
  Matrix bias{};
  int32_t batch_rows = kWhole;
  Norm norm = Norm::rms;
  float eps = 0;
  float weight_offset = 0;
};

// A contiguous e4m3 result, by quantize's rule, with a scale for each `block_cols` of a row. If
// `given` has data, it is the one scale of all values, and `scales` gets a copy of it.
struct Fp8Output {
  uint8_t* q = nullptr;  // aligned
  int32_t block_cols = kWhole;
  ScaleRule rule;
  ScaleGrid given;
  ScaleOutput scales;
};

}  // namespace mirgemm
