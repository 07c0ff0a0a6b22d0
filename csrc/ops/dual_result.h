// The four tensors that quantize_dual returns, and that its fused forms return for each result.
#pragma once

#include "core/dual_quantization.h"
#include "ops/quantize.h"

namespace mirgemm::ops {

// quantize_dual's, in schema order.
struct DualArguments {
  Tensor x;
  Block block;
  std::optional<Tensor> scale = std::nullopt;
  std::optional<Tensor> offsets = std::nullopt;
  std::optional<Tensor> index = std::nullopt;
  bool per_tensor = false;
  bool as_is = true;
  bool transposed = true;
  bool is_merged = false;  // two matrices like x side by side, each padded to whole tiles

  [[nodiscard]] int64_t matrices() const { return x.dim() == 3 ? x.size(0) : 1; }
  [[nodiscard]] int64_t rows() const { return index ? index->size(0) : x.size(x.dim() - 2); }
  [[nodiscard]] int64_t cols() const {
    const int64_t own = shape_of(x).back();
    return is_merged ? 2 * round_up(own, kStepRows) : own;
  }

  [[nodiscard]] int64_t pitch() const { return round_up(cols(), kVectorBytes); }
  [[nodiscard]] int64_t transposed_pitch() const {
    return offsets ? most_steps(rows(), offsets->size(0)) * kStepRows
                   : round_up(rows(), kVectorBytes);
  }

  [[nodiscard]] Granularity granularity() const {
    if (block) return block->front() == 1 ? Granularity::group : Granularity::block;
    return per_tensor || scale ? Granularity::tensor : Granularity::row;
  }

  // That of a result with these sizes for each matrix of x.
  [[nodiscard]] Shape stacked(int64_t height, int64_t width) const {
    return x.dim() == 3 ? Shape{x.size(0), height, width} : Shape{height, width};
  }
};

class DualResult {
 public:
  // From checked arguments. A result without values is filled in here.
  explicit DualResult(const DualArguments& args);

  // If so, there is nothing more to do.
  [[nodiscard]] bool is_empty() const { return is_empty_; }

  // With these values for x.
  [[nodiscard]] DualQuantizeProblem describe(const Operand& x) const;

  void push_to(Stack& stack) const;
  void push_transposed_to(Stack& stack) const;

 private:
  DualArguments args_;
  bool is_empty_;
  Quantized as_is_;
  Quantized transposed_;
};

}  // namespace mirgemm::ops
