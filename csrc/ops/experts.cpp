// An expert block is five steps: dispatch, the first product, the gate, the second product, and
// combine. Dispatch and the gate also quantize the next product's x, where their kernels can. If
// not, they write floats, and the product quantizes those as it would any others. The gate may be
// the first product's epilogue, and a few tokens need no dispatch.
#include "ops/experts.h"

#include <array>

#include "experts/experts.h"
#include "ops/act_quant.h"
#include "ops/experts_arguments.h"
#include "ops/experts_unsorted.h"
#include "ops/fp8_mm.h"
#include "ops/products.h"

namespace mirgemm::ops {
namespace {

Integers integers_of(const Tensor& tensor) {
  return {.data = address_of(tensor),
          .is_int64 = tensor.scalar_type() == ScalarType::Long,
          .row_stride = strides_of(tensor).front(),
          .col_stride = strides_of(tensor).back()};
}

Choices choices_of(const ExpertsArguments& args) {
  const auto top_k = static_cast<uint32_t>(args.top_k_ids.size(1));
  Choices choices{.ids = integers_of(args.top_k_ids),
                  .map = {},
                  .tokens = static_cast<uint32_t>(args.top_k_ids.size(0)),
                  .top_k = top_k,
                  .by_top_k = Divisor(top_k),
                  .experts = static_cast<uint32_t>(args.down.w.size(0))};
  if (args.expert_map) {
    choices.map = integers_of(*args.expert_map);
    choices.mapped_ids = args.expert_map->numel();
  }
  return choices;
}

bool has_scales_in_rows(const Problem& problem) {
  return problem.x_source.mode == ActQuant::token || problem.x_source.mode == ActQuant::group;
}

// One call, for checked arguments in which no size is 0.
class ExpertBlock {
 public:
  ExpertBlock(Call& call, const ExpertsArguments& args)
      : call_(&call),
        args_(&args),
        choices_(choices_of(args)),
        rows_(choices_.count()),
        sorting_(allocate(args.x(), std::array{choices_.experts + (2 * rows_)}, DType::f32)),
        first_(describe(args.gate_up)),
        second_(describe(args.down)) {}

  // Each buffer is freed once its last reader has been launched, and the next ones take its place.
  Tensor run() {
    if (is_faster_unsorted(*call_, *args_, first_, second_)) {
      return combine(multiply_unsorted(*call_, *args_, choices_, first_, second_, choice_rows()));
    }
    if (const std::optional<FusedLaunch> fused = plan_gated()) {
      run_gated(*fused);
    } else {
      dispatch(first_);
      const Tensor gate_up = multiply(first_);
      gate(call_->matrix(gate_up));
    }
    return combine(multiply(second_));
  }

 private:
  // The three arrays of int32 in sorting_.
  [[nodiscard]] int32_t* offsets() const {
    return static_cast<int32_t*>(sorting_.mutable_data_ptr());
  }
  [[nodiscard]] int32_t* choice_rows() const { return offsets() + choices_.experts; }
  [[nodiscard]] int32_t* sources() const { return choice_rows() + rows_; }

  [[nodiscard]] Matrix weights_if(bool are_wanted) const {
    return are_wanted ? call_->matrix(args_->top_k_weights) : Matrix{};
  }

  // A product whose x has no memory yet.
  [[nodiscard]] Problem describe(const Fp8MmArguments& stack) const {
    const DType dtype = stack.output_dtype();
    const int64_t cols = stack.w.size(2);
    const Matrix rows{.dtype = dtype,
                      .rows = rows_,
                      .cols = cols,
                      .row_stride = round_up(cols, kVectorBytes / bytes_of(dtype)),
                      .col_stride = 1};
    Problem problem;
    problem.x.values = rows;
    if (stack.act_quant != ActQuant::none) describe_quantized_x(*call_, stack, rows, problem);
    problem.y.dtype = dtype;
    problem.accum = stack.accum;
    problem.routing = {
        .offsets = offsets(), .stride = 1, .experts = choices_.experts, .skips_unrouted = true};
    return with_weight_of(*call_, stack, problem);
  }

  [[nodiscard]] bool dispatch_quantizes() const {
    return call_->device().is_cuda && has_scales_in_rows(first_) &&
           gpu::can_quantize(call_->matrix(args_->x()), first_.x.scale.block_cols);
  }

  // The first product with the gate in its epilogue, if the planner finds that faster.
  [[nodiscard]] std::optional<FusedLaunch> plan_gated() const {
    if (args_->gate != GateLayout::halves || args_->clamp.exists() || !dispatch_quantizes()) {
      return std::nullopt;
    }
    FusedProduct product{.gate = first_,
                         .up = std::nullopt,
                         .merged = true,
                         .activation = args_->activation,
                         .residual = {}};
    product.gate.x_source = {};
    product.gate.x.values.data = product.gate.x.scale.data = stand_in_address(0);
    product.gate.routing.sources = sources();
    const bool writes_fp8 =
        second_.x.scale.block_cols == kFusedGroup && second_.k() % kFusedGroup == 0;
    return plan_epilogue(*call_, product, writes_fp8 ? DType::e4m3 : first_.y.dtype);
  }

  void run_gated(FusedLaunch fused) {
    Problem& problem = fused.problem;
    if (!fused.plan.candidate.kernel().gathers()) problem.routing.sources = nullptr;
    dispatch(problem);
    if (is_fp8(problem.y.dtype)) {
      const Fp8Output hidden = place_quantized(second_, rows_);
      problem.y.data = hidden.q;
      problem.fusion.rule = hidden.rule;
      problem.fusion.y_scale = hidden.scales;
    } else {
      problem.y.data =
          place_floats(second_);  // the kernel asks for aligned rows, so none is padded
    }
    call_->run(problem, fused.plan);
  }

  // These two give a product's x temporary memory, and return where to write it.
  void* place_floats(Problem& problem) const {
    Matrix& rows = problem.float_x();
    void* data = call_->scratch(rows.rows * rows.pitch_bytes());
    rows.data = data;
    return data;
  }

  Fp8Output place_quantized(Problem& problem, int64_t value_rows) const {
    const Fp8Output out = allocate_quantized_x(*call_, problem, value_rows);
    problem.x.values.data = out.q;
    problem.x.scale.data = out.scales.data;
    problem.x_source = {};
    return out;
  }

  void dispatch(Problem& problem) const {
    Dispatch pass{.choices = choices_,
                  .x = call_->matrix(args_->x()),
                  .weights = weights_if(args_->weights_on_input),
                  .offsets = offsets(),
                  .rows = choice_rows()};
    if (dispatch_quantizes()) {
      const bool gathers = problem.routing.sources != nullptr;
      pass.rule = first_.x_source.rule;
      const Fp8Output out = place_quantized(problem, gathers ? choices_.tokens : rows_);
      pass.values = out.q;
      pass.row_stride = problem.x.values.row_stride;
      pass.scales = out.scales;
      pass.block_cols = out.block_cols;
      pass.sources = gathers ? sources() : nullptr;
    } else {
      pass.values = place_floats(problem);
      pass.row_stride = problem.float_x().row_stride;
    }
    call_->run(pass);
  }

  [[nodiscard]] Tensor multiply(Problem problem) const {
    Tensor y = allocate(args_->x(), std::array{rows_, problem.n()}, problem.y.dtype);
    problem.y.data = y.mutable_data_ptr();
    run_products(*call_, {&problem, 1});
    call_->free_temporaries();
    return y;
  }

  [[nodiscard]] Gating gating_of(const Matrix& gate_up) const {
    // With few rows, reading their number would take longer than gating those that have no expert.
    constexpr int64_t kFewRows = 256;
    const bool skips_rows = rows_ > kFewRows || !call_->device().is_cuda;
    Gating gating{.x = gate_up,
                  .activation = args_->activation,
                  .clamp = args_->clamp,
                  .live_rows = skips_rows ? offsets() + choices_.experts - 1 : nullptr};
    if (args_->gate == GateLayout::none) return gating;
    const bool is_interleaved = args_->gate == GateLayout::interleaved;
    gating.x.cols /= 2;
    gating.x.col_stride = is_interleaved ? 2 : 1;
    gating.up = gating.x;
    gating.up.data =
        gate_up.row_data(0) + ((is_interleaved ? 1 : gating.x.cols) * bytes_of(gate_up.dtype));
    return gating;
  }

  // Makes the second product's x. The gating kernels write rows without padding.
  void gate(const Matrix& gate_up) {
    const Gating gating = gating_of(gate_up);
    if (has_scales_in_rows(second_) && second_.x.values.row_stride == second_.k()) {
      Problem quantized = second_;
      if (call_->try_run(gating, place_quantized(quantized, rows_))) {
        second_ = quantized;
        return;
      }
      call_->free_temporaries();
    }
    const DType dtype = gate_up.dtype;
    const Tensor hidden = call_->keep(allocate(args_->x(), std::array{rows_, second_.k()}, dtype));
    call_->run(gating, Output{.data = hidden.mutable_data_ptr(), .dtype = dtype});
    const bool is_read_as_is = second_.x_source.mode == ActQuant::none;
    second_.float_x() = is_read_as_is ? with_aligned_rows(*call_, hidden) : call_->matrix(hidden);
  }

  [[nodiscard]] Tensor combine(const Tensor& products) const {
    const DType dtype = second_.y.dtype;
    Tensor y = allocate(args_->x(), shape_of(args_->x()), dtype);
    call_->run(Combination{.products = call_->matrix(products),
                           .rows = choice_rows(),
                           .weights = weights_if(!args_->weights_on_input),
                           .tokens = choices_.tokens,
                           .top_k = choices_.top_k,
                           .y = {.data = y.mutable_data_ptr(), .dtype = dtype}});
    return y;
  }

  Call* call_;
  const ExpertsArguments* args_;
  Choices choices_;
  int64_t rows_;
  Tensor sorting_;
  Problem first_;
  Problem second_;
};

}  // namespace

void fp8_experts_op(Stack stack) {
  auto args = ExpertsArguments::pop(stack);
  args.check();

  const Tensor& x = args.x();
  Call call(x);
  const bool maps_nothing = args.expert_map && args.expert_map->numel() == 0;
  if (args.top_k_ids.numel() > 0 && args.down.w.numel() > 0 && !maps_nothing) {
    return stack.push(ExpertBlock(call, args).run());
  }
  const Tensor y = allocate(x, shape_of(x), dtype_of(x));
  fill(y, 0);
  stack.push(y);
}

}  // namespace mirgemm::ops
