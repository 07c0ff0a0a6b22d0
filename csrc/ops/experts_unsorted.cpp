#include "ops/experts_unsorted.h"

#include <array>

#include "config/cost.h"
#include "experts/experts.h"

namespace mirgemm::ops {
namespace {

// What sorting costs in launches and in their gaps. Without it, every choice reads its expert's
// weights for itself and a little more slowly, and adds blocks however small those are.
MIRGEMM_FITTED(kSortingCycles, 19000);
MIRGEMM_FITTED(kUnsortedSlowdown, 1.15);
MIRGEMM_FITTED(kUnsortedChoiceCycles, 200);

double expert_bytes(const Problem& problem) { return real(problem.n()) * real(problem.k()); }

Matvec matvec_of(const Choices& choices, const Problem& problem, const Matrix& x, void* y) {
  const ActQuant mode = problem.x_source.mode;
  return {.choices = choices,
          .x = x,
          .act_quant = mode,
          .rule = problem.x_source.rule,
          .given_scale = mode == ActQuant::given ? problem.x.scale : ScaleGrid{},
          .w = problem.w,
          .bias = problem.bias,
          .y = y};
}

}  // namespace

bool is_faster_unsorted(Call& call, const ExpertsArguments& args, const Problem& first,
                        const Problem& second) {
  // The choice depends on the number of tokens, and changes the last bits.
  if (!call.device().is_cuda || first.accum == Accum::invariant) return false;
  if (!forced_kernels().pattern().empty()) return false;
  // A static scale is for the weighted input.
  if (args.weights_on_input && first.x_source.mode == ActQuant::given) return false;
  if (!gpu::suits_matvec(first) || !gpu::suits_matvec(second)) return false;

  const double choices = real(first.m());
  const double expert_cycles =
      (expert_bytes(first) + expert_bytes(second)) / call.device().memory_bytes_per_cycle;
  return choices * ((kUnsortedSlowdown * expert_cycles) + kUnsortedChoiceCycles) <
             kSortingCycles + (likely_experts(first) * expert_cycles) &&
         call.matrix(args.x()).has_aligned_rows();
}

Tensor multiply_unsorted(Call& call, const ExpertsArguments& args, const Choices& choices,
                         const Problem& first, const Problem& second, int32_t* rows) {
  const DType dtype = first.y.dtype;
  const Tensor hidden = call.keep(allocate(args.x(), std::array{second.m(), second.k()}, dtype));
  Tensor products = allocate(args.x(), std::array{second.m(), second.n()}, dtype);

  Matvec gate_up = matvec_of(choices, first, call.matrix(args.x()), hidden.mutable_data_ptr());
  gate_up.rows = rows;
  gate_up.weights = args.weights_on_input ? call.matrix(args.top_k_weights) : Matrix{};
  gate_up.gate = args.gate;
  gate_up.activation = args.activation;
  gate_up.clamp = args.clamp;
  call.run(gate_up);
  call.run(matvec_of(choices, second, call.matrix(hidden), products.mutable_data_ptr()));
  return products;
}

}  // namespace mirgemm::ops
