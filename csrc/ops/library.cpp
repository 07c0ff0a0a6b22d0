// Schemas and kernel registrations. Fake kernels are registered from Python.
#include <torch/csrc/stable/library.h>

#include "ops/combine.h"
#include "ops/dual_quantize.h"
#include "ops/experts.h"
#include "ops/fp8_mm.h"
#include "ops/fused_mm.h"
#include "ops/fused_quantize.h"
#include "ops/introspection.h"
#include "ops/multi_mm.h"
#include "ops/quantize.h"
#include "ops/tiled_mm.h"
#include "ops/wgrad.h"

#define MIRGEMM_FP8_SCALES "Tensor? x_scale=None, Tensor? w_scale=None, Tensor? bias=None"
#define MIRGEMM_FP8_OPTIONS                                                   \
  "int[]? x_block=None, int[]? w_block=None, bool w_scale_divides=False, "    \
  "str act_quant=\"none\", bool act_pow2=False, float? act_amax_limit=None, " \
  "ScalarType? out_dtype=None, str accum=\"precise\""

#define MIRGEMM_FP8_MM_PARAMETERS \
  "Tensor x, Tensor w, " MIRGEMM_FP8_SCALES ", *, " MIRGEMM_FP8_OPTIONS
#define MIRGEMM_FP8_GROUPED_MM_PARAMETERS \
  "Tensor x, Tensor w, Tensor offsets, " MIRGEMM_FP8_SCALES ", *, " MIRGEMM_FP8_OPTIONS

#define MIRGEMM_FUSED_MM_TENSORS            \
  "Tensor x, Tensor w, " MIRGEMM_FP8_SCALES \
  ", Tensor? up=None, Tensor? up_scale=None, Tensor? up_bias=None, Tensor? residual=None"
#define MIRGEMM_FUSED_MM_OPTIONS "str activation=\"none\", bool merged=False, " MIRGEMM_FP8_OPTIONS
#define MIRGEMM_FP8_RESULT_OPTIONS "int[]? block=None, bool pow2=False, float? amax_limit=None"

#define MIRGEMM_TILED_MM_PARAMETERS \
  "Tensor a, Tensor b, *, str precision=\"fp32\", ScalarType? out_dtype=None"

namespace mirgemm::ops {
namespace {

template <void (*kOperator)(Stack)>
void boxed(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  kOperator(Stack(stack));
}

template <typename Library>
void define_operators(Library& library) {
  library.def("fp8_mm(" MIRGEMM_FP8_MM_PARAMETERS ") -> Tensor");
  library.def("fp8_grouped_mm(" MIRGEMM_FP8_GROUPED_MM_PARAMETERS ") -> Tensor");
  library.def(
      "quantize(Tensor x, int[]? block=None, Tensor? scale=None, *, bool per_tensor=False, "
      "ScalarType? dtype=None, bool pow2=False, float? amax_limit=None) -> (Tensor, Tensor)");
  library.def(
      "dequantize(Tensor q, Tensor? scale=None, int[]? block=None, *, ScalarType? dtype=None) "
      "-> Tensor");
  library.def("tiled_mm(" MIRGEMM_TILED_MM_PARAMETERS ") -> Tensor");
  // A schema cannot give a list of tensors a default.
  library.def(
      "fp8_multi_mm(Tensor x, Tensor[] w, Tensor? x_scale, Tensor?[] w_scale, Tensor?[] bias, "
      "*, " MIRGEMM_FP8_OPTIONS ") -> Tensor[]");
  library.def("fp8_fused_mm(" MIRGEMM_FUSED_MM_TENSORS ", *, " MIRGEMM_FUSED_MM_OPTIONS
              ") -> Tensor");
  library.def("fp8_fused_mm_quantize(" MIRGEMM_FUSED_MM_TENSORS
              ", Tensor? out_scale=None, *, " MIRGEMM_FUSED_MM_OPTIONS
              ", int[]? out_block=None, bool out_pow2=False, float? out_amax_limit=None) -> "
              "(Tensor, Tensor)");
  library.def(
      "norm_quantize(Tensor x, Tensor? weight=None, Tensor? bias=None, Tensor? residual=None, "
      "Tensor? scale=None, *, str norm=\"rms\", float eps=1e-06, float "
      "weight_offset=0.0, " MIRGEMM_FP8_RESULT_OPTIONS ") -> (Tensor, Tensor, Tensor)");
  library.def(
      "gated_quantize(Tensor gate, Tensor? up=None, Tensor? scale=None, *, str "
      "activation=\"silu\", " MIRGEMM_FP8_RESULT_OPTIONS ") -> (Tensor, Tensor)");
  library.def(
      "fp8_experts(Tensor x, Tensor top_k_ids, Tensor top_k_weights, Tensor gate_up, Tensor down, "
      "Tensor? gate_up_scale=None, Tensor? down_scale=None, "
      "Tensor? gate_up_bias=None, Tensor? down_bias=None, "
      "Tensor? gate_up_input_scale=None, Tensor? down_input_scale=None, Tensor? expert_map=None, "
      "*, int[]? gate_up_block=None, int[]? down_block=None, int[]? x_block=None, "
      "str act_quant=\"none\", bool act_pow2=False, float? act_amax_limit=None, "
      "str accum=\"precise\", str activation=\"silu\", str gate=\"halves\", float? limit=None, "
      "float alpha=1.0, float up_offset=0.0, bool weights_on_input=False) -> Tensor");
  library.def(
      "quantize_dual(Tensor x, int[]? block=None, Tensor? scale=None, Tensor? offsets=None, "
      "Tensor? index=None, *, bool per_tensor=False, bool as_is=True, bool transposed=True) "
      "-> (Tensor, Tensor, Tensor, Tensor)");
  library.def(
      "swiglu_quantize_dual(Tensor gate, Tensor up, int[]? block=None, Tensor? offsets=None, "
      "Tensor? row_weights=None, *, bool per_tensor=False, bool transposed=True) "
      "-> (Tensor, Tensor, Tensor, Tensor)");
  library.def(
      "swiglu_grad_quantize_dual(Tensor grad, Tensor gate, Tensor up, int[]? block=None, *, "
      "bool per_tensor=False, bool transposed=True) "
      "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)");
  library.def(
      "merged_swiglu_grad_quantize_dual(Tensor grad, Tensor gate, Tensor up, int[]? block=None, "
      "Tensor? offsets=None, Tensor? row_weights=None, *, bool per_tensor=False, "
      "bool transposed=True, bool recomputes=False) "
      "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)");
  library.def(
      "fp8_wgrad(Tensor grad_t, Tensor x_t, Tensor grad_scale, Tensor x_scale, "
      "Tensor? offsets=None, *, int[]? block=None, ScalarType? out_dtype=None) -> Tensor");
  library.def("_combine(Tensor rows, Tensor places) -> Tensor");
}

template <typename Library>
void register_kernels(Library& library) {
  library.impl("fp8_mm", boxed<fp8_mm_op>);
  library.impl("fp8_grouped_mm", boxed<fp8_grouped_mm_op>);
  library.impl("quantize", boxed<quantize_op>);
  library.impl("dequantize", boxed<dequantize_op>);
  library.impl("tiled_mm", boxed<tiled_mm_op>);
  library.impl("fp8_multi_mm", boxed<fp8_multi_mm_op>);
  library.impl("fp8_fused_mm", boxed<fp8_fused_mm_op>);
  library.impl("fp8_fused_mm_quantize", boxed<fp8_fused_mm_quantize_op>);
  library.impl("norm_quantize", boxed<norm_quantize_op>);
  library.impl("gated_quantize", boxed<gated_quantize_op>);
  library.impl("fp8_experts", boxed<fp8_experts_op>);
  library.impl("quantize_dual", boxed<quantize_dual_op>);
  library.impl("swiglu_quantize_dual", boxed<swiglu_quantize_dual_op>);
  library.impl("swiglu_grad_quantize_dual", boxed<swiglu_grad_quantize_dual_op>);
  library.impl("merged_swiglu_grad_quantize_dual", boxed<merged_swiglu_grad_quantize_dual_op>);
  library.impl("fp8_wgrad", boxed<fp8_wgrad_op>);
  library.impl("_combine", boxed<combine_op>);
}

}  // namespace

STABLE_TORCH_LIBRARY(mirgemm, library) {
  define_operators(library);

  library.def("_catalogue() -> str");
  library.def("_force_kernel(str pattern) -> str");
  library.def("_plan_fp8_mm(" MIRGEMM_FP8_MM_PARAMETERS ", str target=\"\") -> str");
  library.def("_plan_fp8_grouped_mm(" MIRGEMM_FP8_GROUPED_MM_PARAMETERS
              ", str target=\"\") -> str");
  library.def("_explain_fp8_mm(" MIRGEMM_FP8_MM_PARAMETERS
              ", Tensor? place=None, str target=\"\") -> str");
  library.def("_explain_fp8_grouped_mm(" MIRGEMM_FP8_GROUPED_MM_PARAMETERS
              ", Tensor? place=None, str target=\"\") -> str");
  library.def("_plan_tiled_mm(" MIRGEMM_TILED_MM_PARAMETERS ", str target=\"\") -> str");
  library.def("_explain_tiled_mm(" MIRGEMM_TILED_MM_PARAMETERS
              ", Tensor? place=None, str target=\"\") -> str");
  library.def("_slopes_fp8_mm(" MIRGEMM_FP8_MM_PARAMETERS ", str kernels=\"\") -> str");
  library.def("_slopes_fp8_grouped_mm(" MIRGEMM_FP8_GROUPED_MM_PARAMETERS
              ", str kernels=\"\") -> str");
  library.def("_slopes_tiled_mm(" MIRGEMM_TILED_MM_PARAMETERS ", str kernels=\"\") -> str");
  library.def("_cost_constants() -> str");
  library.def("_set_cost_constant(str name, float value) -> ()");
  library.def("_build_info() -> str");
  library.def("_back_end(Tensor place) -> str");
}

STABLE_TORCH_LIBRARY_IMPL(mirgemm, CPU, library) { register_kernels(library); }
// A build without CUDA registers these too, so that it can say how to rebuild.
STABLE_TORCH_LIBRARY_IMPL(mirgemm, CUDA, library) { register_kernels(library); }

STABLE_TORCH_LIBRARY_IMPL(mirgemm, CompositeExplicitAutograd, library) {
  library.impl("_catalogue", boxed<catalogue_op>);
  library.impl("_force_kernel", boxed<force_kernel_op>);
  library.impl("_plan_fp8_mm", boxed<plan_op<Fp8MmArguments>>);
  library.impl("_plan_fp8_grouped_mm", boxed<plan_op<Fp8GroupedMmArguments>>);
  library.impl("_explain_fp8_mm", boxed<explain_op<Fp8MmArguments>>);
  library.impl("_explain_fp8_grouped_mm", boxed<explain_op<Fp8GroupedMmArguments>>);
  library.impl("_plan_tiled_mm", boxed<plan_op<TiledMmArguments>>);
  library.impl("_explain_tiled_mm", boxed<explain_op<TiledMmArguments>>);
  library.impl("_slopes_fp8_mm", boxed<slopes_op<Fp8MmArguments>>);
  library.impl("_slopes_fp8_grouped_mm", boxed<slopes_op<Fp8GroupedMmArguments>>);
  library.impl("_slopes_tiled_mm", boxed<slopes_op<TiledMmArguments>>);
  library.impl("_cost_constants", boxed<cost_constants_op>);
  library.impl("_set_cost_constant", boxed<set_cost_constant_op>);
  library.impl("_build_info", boxed<build_info_op>);
  library.impl("_back_end", boxed<back_end_op>);
}

// The same operators again, but never given an autograd kernel. Eager calls that need no gradient
// are sent here: see mirgemm/_autograd/shortcut.py.
STABLE_TORCH_LIBRARY(_mirgemm, library) { define_operators(library); }
STABLE_TORCH_LIBRARY_IMPL(_mirgemm, CPU, library) { register_kernels(library); }
STABLE_TORCH_LIBRARY_IMPL(_mirgemm, CUDA, library) { register_kernels(library); }

}  // namespace mirgemm::ops
