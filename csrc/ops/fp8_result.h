// The e4m3 values and scales that a fused operator returns.
#pragma once

#include <optional>
#include <string_view>

#include "core/fused.h"
#include "ops/call.h"
#include "ops/quantize.h"

namespace mirgemm::ops {

// The schema's names for the options.
struct Fp8ResultNames {
  std::string_view scale = "scale";
  std::string_view block = "block";
  std::string_view pow2 = "pow2";
  std::string_view amax_limit = "amax_limit";
};

// Takes the block, pow2 and amax_limit, which end each schema, off the stack.
QuantizeOptions pop_result_options(Stack& stack, std::optional<Tensor> scale);

void check_result_options(const QuantizeOptions& options, const Fp8ResultNames& names,
                          std::string_view first_name, const Tensor& first);

class Fp8Result {
 public:
  // On the device of `like`, for checked options that outlive it.
  Fp8Result(const Tensor& like, ShapeView shape, const QuantizeOptions& options);

  // An empty result is complete already.
  [[nodiscard]] bool is_empty() const { return q_.numel() == 0; }

  // Where a kernel writes it.
  [[nodiscard]] Fp8Output output() const;

  // Quantizes the values of a Gating or a Normalization. Those that no one kernel takes go through
  // float32 in temporary memory.
  template <typename Pass>
  void compute(Call& call, const Pass& pass) const {
    if (call.try_run(pass, output())) return;
    quantize(call, DType::f32, [&](const Output& values) { call.run(pass, values); });
  }

  // Quantizes the floats that `write` leaves in temporary memory.
  template <typename Write>
  void quantize(Call& call, DType dtype, Write write) const {
    const Tensor values = call.keep(allocate(q_, shape_of(q_), dtype));
    write(Output{.data = values.mutable_data_ptr(), .dtype = dtype});
    quantize_from(call, values);
  }

  void push_to(Stack& stack) const;

 private:
  void quantize_from(Call& call, const Tensor& values) const;

  const QuantizeOptions* options_;
  Tensor q_;
  Tensor scale_;
};

}  // namespace mirgemm::ops
