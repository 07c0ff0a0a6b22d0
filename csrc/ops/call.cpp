#include "ops/call.h"

#include <dlfcn.h>

#include <algorithm>
#include <utility>

#include "cpu/fused.h"
#include "cpu/launch.h"
#include "cpu/mixture.h"
#include "cuda/copy.h"
#include "cuda/device.h"
#include "experts/experts.h"
#include "ops/error.h"
#include "ops/torch_products.h"
#include "plan/memo.h"
#include "quantize/fused.h"
#include "quantize/quantize.h"

namespace mirgemm::ops {
namespace {

DeviceInfo describe_cpu() {
  uint32_t threads = 1;
  TORCH_ERROR_CODE_CHECK(torch_get_num_threads(&threads));
  return {.processors = static_cast<int>(threads), .isa = cpu::best_isa()};
}

// Found at run time, so that one library loads under PyTorch builds with and without CUDA.
using StreamGetter = AOTITorchError (*)(int32_t device_index, void** stream);

StreamGetter find_stream_getter() {
  void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  void* symbol =
      dlsym(library != nullptr ? library : RTLD_DEFAULT, "aoti_torch_get_current_cuda_stream");
  if (symbol == nullptr) fail("needs a CUDA build of PyTorch for GPU tensors");
  return reinterpret_cast<StreamGetter>(symbol);
}

}  // namespace

plan::Shortlist& forced_kernels() {
  thread_local plan::Shortlist list = plan::Shortlist::all();
  return list;
}

Call::Call(const Tensor& first) : first_(first) {
  if (!first.is_cuda()) {
    device_ = describe_cpu();
  } else if constexpr (kWithCuda) {
    guard_.emplace(first.get_device_index());
    device_ = gpu::activate(first.get_device_index());
  } else {
    fail("this build has no CUDA kernels, and got a tensor on ", device_text(first),
         ". Install the CUDA toolkit (12.8 or newer), put nvcc on PATH or set CUDA_HOME, and "
         "rebuild with: pip install --force-reinstall --no-deps --no-cache-dir .");
  }
}

Call::Call(Tensor first, const DeviceInfo& device)
    : first_(std::move(first)), device_(device), is_rehearsal_(true) {}

Tensor Call::keep(Tensor tensor) { return temporaries_.emplace_back(std::move(tensor)); }

Tensor Call::dense_copy(const Tensor& tensor, int row_bytes) {
  Tensor copy = keep(allocate(tensor, shape_of(tensor), dtype_of(tensor), row_bytes));
  if (is_rehearsal_) {
    skipped_copies_.push_back(tensor.get());
  } else if (!transpose(tensor, copy) && !align_rows(tensor, copy)) {
    copy_into(copy, tensor);
  }
  return copy;
}

bool Call::transpose(const Tensor& from, const Tensor& to) {
  if constexpr (kWithCuda) {
    if (!device_.is_cuda || from.dim() < 2 || from.numel() == 0) return false;
    const std::optional<Operand> source = view_as_matrices(from);
    if (!source || !gpu::is_worth_transposing(source->values)) return false;
    const int64_t batches = row_count(shape_of(from)) / source->values.rows;
    gpu::transpose(*source, view_as_matrices(to).value_or(Operand{}), batches, device_, *this);
  }
  return kWithCuda;
}

bool Call::align_rows(const Tensor& from, const Tensor& to) {
  if constexpr (kWithCuda) {
    if (!device_.is_cuda || from.dim() == 0 || from.numel() == 0) return false;
    const std::optional<Matrix> source = view_as_matrix(from);
    const Matrix target = view_as_matrix(to).value_or(Matrix{});
    if (!source || source->col_stride != 1 || !target.has_aligned_rows()) return false;
    gpu::align_rows(*source, target, device_, *this);
  }
  return kWithCuda;
}

bool Call::would_copy(const Tensor& tensor) const {
  return std::ranges::find(skipped_copies_, tensor.get()) != skipped_copies_.end();
}

Matrix Call::matrix(const Tensor& tensor) {
  if (const std::optional<Matrix> view = view_as_matrix(tensor)) return *view;
  return view_as_matrix(dense_copy(tensor, kVectorBytes)).value_or(Matrix{});
}

Matrix Call::matrix_if_given(const std::optional<Tensor>& tensor) {
  return tensor ? matrix(*tensor) : Matrix{};
}

Plan Call::plan(const Problem& problem) const {
  const std::optional<Plan> found = find_plan(problem);
  return found ? *found : plan::choose(problem, device_, forced_kernels());  // which says why not
}

std::optional<Plan> Call::find_plan(const Problem& problem) const {
  const plan::Shortlist& forced = forced_kernels();
  if (forced.pattern().empty()) return plan::find_or_recall(problem, device_);
  return plan::find(problem, device_, forced);
}

void Call::run(const Problem& problem, const Plan& plan) {
  plan.candidate.backend->launch(problem, plan, *this);
}

void Call::run(const QuantizeProblem& problem) {
  if (!device_.is_cuda) {
    cpu::quantize(problem, plan::choose_isa(device_, forced_kernels()), *this);
  } else if constexpr (kWithCuda) {
    gpu::quantize(problem, device_, *this);
  }
}

void Call::run(std::span<const DequantizeProblem> problems) {
  if (!device_.is_cuda) {
    for (const DequantizeProblem& problem : problems) {
      cpu::dequantize(problem, plan::choose_isa(device_, forced_kernels()), *this);
    }
  } else if constexpr (kWithCuda) {
    gpu::dequantize(problems, device_, *this);
  }
}

void Call::run(const Dispatch& dispatch) {
  if (!device_.is_cuda) {
    cpu::dispatch(dispatch, *this);
  } else if constexpr (kWithCuda) {
    gpu::dispatch(dispatch, device_, *this);
  }
}

void Call::run(const Matvec& matvec) {
  if constexpr (kWithCuda) gpu::matvec(matvec, device_, *this);
}

void Call::run(const Combination& combination) {
  if (!device_.is_cuda) {
    cpu::combine(combination, *this);
  } else if constexpr (kWithCuda) {
    gpu::combine(combination, device_, *this);
  }
}

template <typename Pass>
void Call::run(const Pass& pass, const Output& y) {
  if (!device_.is_cuda) {
    cpu::evaluate(pass, y, *this);
  } else if constexpr (kWithCuda) {
    gpu::evaluate(pass, y, device_, *this);
  }
}

template <typename Pass>
bool Call::try_run(const Pass& pass, const Fp8Output& out) {
  if constexpr (kWithCuda) {
    if (device_.is_cuda) return gpu::try_quantize(pass, out, device_, *this);
  }
  return false;
}

template void Call::run(const Gating&, const Output&);
template void Call::run(const Normalization&, const Output&);
template bool Call::try_run(const Gating&, const Fp8Output&);
template bool Call::try_run(const Normalization&, const Fp8Output&);

void Call::scaled_mm(const Problem& problem) { torch_scaled_mm(first_, problem); }

void Call::linear(const Matrix& x, const Matrix& w, const Bias& bias, const Matrix& y) {
  torch_linear(first_, x, w, bias, y);
}

void Call::multiply_scales(const ScaleGrid& column, int64_t size, const ScaleGrid& single,
                           float* products) {
  torch_multiply_scales(first_, column, size, single, products);
}

void* Call::scratch(int64_t bytes) {
  const Shape shape{ceil_div<int64_t>(bytes, sizeof(float))};
  return keep(allocate(first_, shape, DType::f32)).mutable_data_ptr();
}

void* Call::stream() const {
  static const StreamGetter get_current_stream = find_stream_getter();
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(get_current_stream(first_.get_device_index(), &stream));
  return stream;
}

void Call::run_ranges(int64_t tasks, Range range, void* context) const {
  TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, tasks, /*grain_size=*/1, range, context));
}

}  // namespace mirgemm::ops
