// One running operator: its device, its temporaries, and the way to its back end.
#pragma once

#include <torch/csrc/stable/accelerator.h>

#include <optional>
#include <vector>

#include "core/device.h"
#include "core/experts.h"
#include "core/fused.h"
#include "core/problem.h"
#include "core/quantization.h"
#include "core/runtime.h"
#include "ops/tensor.h"
#include "plan/planner.h"

namespace mirgemm::ops {

inline constexpr bool kWithCuda = MIRGEMM_WITH_CUDA != 0;

// What this thread's planner may choose from: everything, unless a test or benchmark says less.
plan::Shortlist& forced_kernels();

class Call final : public Runtime {
 public:
  // Makes the device of `first` current until the call ends.
  explicit Call(const Tensor& first);

  // A rehearsal: it lays out operands as a call on `device` would. It copies nothing, and is not
  // for running.
  Call(Tensor first, const DeviceInfo& device);

  [[nodiscard]] const DeviceInfo& device() const { return device_; }

  // Holds a temporary until the call ends.
  Tensor keep(Tensor tensor);

  // Ends all temporaries and scratch memory early. Work that has been launched may still use them.
  void free_temporaries() { temporaries_.clear(); }

  // A temporary copy whose rows are dense and padded to a multiple of `row_bytes`.
  Tensor dense_copy(const Tensor& tensor, int row_bytes = 1);

  // Whether a rehearsal has been asked for a copy of this argument.
  [[nodiscard]] bool would_copy(const Tensor& tensor) const;

  // The tensor as [rows, last size], copied if its leading dimensions do not merge.
  Matrix matrix(const Tensor& tensor);
  Matrix matrix_if_given(const std::optional<Tensor>& tensor);

  [[nodiscard]] Plan plan(const Problem& problem) const;
  // The same for a problem that no kernel may be able to run.
  [[nodiscard]] std::optional<Plan> find_plan(const Problem& problem) const;

  void run(const Problem& problem, const Plan& plan);
  void run(const QuantizeProblem& problem);
  void run(std::span<const DequantizeProblem> problems) override;
  void run(const Dispatch& dispatch);
  void run(const Matvec& matvec);  // on a GPU
  void run(const Combination& combination);

  // These take a Gating or a Normalization. The second says whether one kernel could do it all.
  template <typename Pass>
  void run(const Pass& pass, const Output& y);
  template <typename Pass>
  bool try_run(const Pass& pass, const Fp8Output& out);

  void scaled_mm(const Problem& problem) override;
  void linear(const Matrix& x, const Matrix& w, const Bias& bias, const Matrix& y) override;
  void multiply_scales(const ScaleGrid& column, int64_t size, const ScaleGrid& single,
                       float* products) override;

  void* scratch(int64_t bytes) override;
  [[nodiscard]] void* stream() const override;
  [[nodiscard]] int threads() const override { return device_.processors; }

 private:
  // Each does one kind of copy on a GPU, and says whether it was that kind.
  bool transpose(const Tensor& from, const Tensor& to);
  bool align_rows(const Tensor& from, const Tensor& to);

  void run_ranges(int64_t tasks, Range range, void* context) const override;

  Tensor first_;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  DeviceInfo device_;
  bool is_rehearsal_ = false;
  std::vector<Tensor> temporaries_;
  std::vector<AtenTensorHandle> skipped_copies_;
};

}  // namespace mirgemm::ops
