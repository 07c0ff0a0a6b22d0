#include "explain/explanation.h"

#include <algorithm>
#include <iterator>
#include <utility>
#include <vector>

#include "config/cost.h"
#include "config/name.h"
#include "explain/advice.h"
#include "explain/occupancy.h"
#include "explain/text.h"
#include "sm90/epilogue/store.h"

namespace mirgemm::explain {
namespace {

// A field of the plan, and the sentence that accounts for it, if it needs one.
struct Finding {
  std::string value = "null";
  std::string reason{};
};

// What the operator's documentation calls x, w and y.
struct Names {
  const char* x = "x";
  const char* w = "w";
  const char* y = "y";
};

Names names_in(const Problem& problem) {
  return problem.has_fp8_weights() ? Names{} : Names{.x = "a", .w = "b", .y = "c"};
}

std::string summary_of(const Kernel& kernel, const Problem& problem) {
  if (kernel.aligns()) return "its threads load w for Hopper's tensor cores, as TMA cannot";
  if (kernel.w_is_transposed) return "its threads transpose w for Hopper's tensor cores";
  const auto [x, w, y] = names_in(problem);
  const bool is_fp8 = problem.has_fp8_weights();
  switch (kernel.family) {
    case Family::sm90:
      return words("TMA feeds Hopper's tensor cores with large tiles of ", x, " and ", w);
    case Family::sm90_swap_ab:
      return words("TMA feeds Hopper's tensor cores with ", w, " and ", x, " swapped, which suits ",
                   is_fp8 ? "a narrow or float x" : "few rows or few tiles");
    case Family::portable_fp8: return "it uses FP8 tensor cores, and takes w in any layout";
    case Family::portable_mma:
      return is_fp8 ? "it uses tensor cores, and takes w in any layout"
                    : "it uses the tensor cores that every supported GPU has";
    case Family::portable_stream: return "it streams w from memory straight to the tensor cores";
    case Family::portable_fma: return "it takes any call, but uses no tensor cores";
    case Family::cpu_dot:
      return words("it takes dot products of rows, which suits few rows of ", x, " or of ", w);
    case Family::cpu_panel:
      return words("it decodes ", w, " a panel at a time, for all rows of ", x, " to share");
    case Family::torch_scaled_mm:
      return "the product is handed to torch._scaled_mm, as no kernel here is tuned for it on this "
             "GPU";
    case Family::torch_linear:
      return words(mirgemm::is_fp8(problem.x.values.dtype) ? "x and w are" : "w is",
                   " dequantized to bfloat16 and handed to PyTorch's linear, as no kernel here is "
                   "tuned for it on this GPU");
  }
  return "";
}

std::string rows_of(const Problem& problem) {
  if (problem.routing.exists())
    return words("E = ", problem.routing.experts, ", T = ", problem.m());
  const std::string batch = problem.batches > 1 ? words(problem.batches, " products with ") : "";
  return words(batch, "M = ", problem.m());
}

Finding find_kernel(const Rehearsal& call, const plan::Shortlist& shortlist) {
  const Problem& problem = call.problem;
  const std::string among =
      shortlist.pattern().empty() ? "" : words(" of those that match \"", shortlist.pattern(), '"');
  return {json::text(name_of(call.plan.candidate)),
          words("For ", rows_of(problem), ", N = ", problem.n(), " and K = ", problem.k(),
                ", this kernel has the lowest estimated time", among,
                " that the call allows: ", summary_of(call.plan.candidate.kernel(), problem), '.')};
}

// For tiled_mm's float32 operands.
std::string how_float32_is_multiplied(const Kernel& kernel, Precision precision) {
  if (kernel.uses_tensor_cores() && kernel.rounds_to_tf32()) {
    return R"(Tensor cores take a and b as TF32, as precision="tf32" allows.)";
  }
  return words(kernel.uses_tensor_cores()
                   ? "Each float32 is split into three bfloat16 parts, and the sums of six "
                     "tensor-core products are added in float32"
                   : "Products and sums are in float32",
               precision == Precision::tf32 ? R"(, so precision="tf32" changes nothing.)" : ".");
}

Finding find_split(const Rehearsal& call) {
  const Candidate& candidate = call.plan.candidate;
  Finding split{.value = json::number(candidate.split_k)};
  if (candidate.split_k > 1) {
    split.reason = words("To spread the work over the ", call.device.processors, " SMs, ",
                         candidate.split_k, " blocks split the K of each tile.");
  } else if (const StreamK& cut = call.plan.stream_k; cut.parts > 1) {
    split.reason =
        words("To spread the last wave over the ", call.device.processors,
              " SMs, stream-K cuts each of its ", cut.split_tiles * candidate.sharing_blocks,
              " tiles into ", cut.parts, " parts",
              candidate.reduces_apart ? ", which a second kernel adds up." : ".");
  } else if (candidate.sharing_blocks > 1) {
    const Names names = names_in(call.problem);
    split.reason = words("Blocks work in pairs, which share their loads of ",
                         candidate.kernel().swaps_ab() ? names.x : names.w,
                         call.plan.schedule.is_folded ? ", except in the last row of tiles." : ".");
  }
  return split;
}

Finding find_waves(const Rehearsal& call) {
  const Plan& plan = call.plan;
  if (!call.device.is_cuda) return {.value = "0"};
  const int64_t tiles = plan.schedule.count();
  const int64_t places = wave_tiles(plan, call.device, call.blocks_per_sm);
  const int64_t waves = ceil_div(tiles, places);
  // A routing decides how many blocks find work.
  if (waves == 1 && call.problem.routing.exists()) {
    return {"1", words("All tiles run at once: ", tiles, " of them, for ", call.device.processors,
                       " SMs.")};
  }
  if (waves == 1) {
    return {"1", words("All blocks run at once: ", plan.blocks, " of them, for ",
                       call.device.processors, " SMs.")};
  }
  const int pair = plan.candidate.sharing_blocks;
  return {std::to_string(waves),
          words("The GPU has room for ", places * pair, " tiles at a time, and there are ",
                tiles * pair, ", so the last wave is ",
                ceil_div(100 * (tiles - ((waves - 1) * places)), places), "% full.")};
}

Finding find_bound(const Rehearsal& call) {
  if (!call.device.is_cuda) return {};
  const auto [arithmetic, memory] = call.plan.load;
  const bool is_memory = memory > arithmetic;
  return {json::text(is_memory ? "memory" : "arithmetic"),
          words(is_memory ? "Memory" : "Arithmetic",
                " bounds the call: the busiest SM works for about ", whole(arithmetic),
                " cycles, and memory for ", whole(memory), '.')};
}

Finding find_store(const Rehearsal& call) {
  const Candidate& candidate = call.plan.candidate;
  const Kernel& kernel = candidate.kernel();
  const std::string direct = json::text("direct");
  if (!kernel.is_hopper()) return {.value = direct};
  const auto because = [&](const auto&... cause) {
    return Finding{direct, words("Threads store ", names_in(call.problem).y, " without TMA, as ",
                                 cause..., '.')};
  };
  switch (sm90::choose_store(call.problem, candidate)) {
    case sm90::Store::tma: return {.value = json::text("tma")};
    case sm90::Store::split_k: return because("each block finishes only part of a tile");
    case sm90::Store::routed_rows: return because("TMA cannot stop at the end of an expert");
    case sm90::Store::narrow_tile:
      return because("a tile is only ", kernel.tile.m, " by ", kernel.tile.n);
    case sm90::Store::wide_values: return because("this kernel stages only 16-bit results");
    case sm90::Store::unaligned_rows:
      return because("N = ", call.problem.n(), " gives it rows of ",
                     call.problem.y_matrix().pitch_bytes(),
                     " bytes, which is not a multiple of 16");
  }
  return {};
}

Finding find_quantizing(const Rehearsal& call) {
  if (plan::quantizes_first(call.problem, call.plan)) {
    return {json::text("before"), "x is quantized in a pass of its own, before this kernel."};
  }
  if (!call.plan.candidate.kernel().quantizes()) return {};
  return {json::text("inside"), "x is quantized inside this kernel, which saves a launch."};
}

const char* cause_of(Copy copy, const DeviceInfo& device) {
  switch (copy) {
    case Copy::none: break;
    case Copy::unaligned: return "its rows are not dense, evenly spaced and aligned to 16 bytes";
    case Copy::columns:
      return device.runs_sm90 ? "it is column-major, and TF32 kernels read only rows"
                              : "it is column-major, and this GPU's kernels read only rows";
    case Copy::uneven_rows: return "its rows are not evenly spaced across its leading dimensions";
    case Copy::uneven_matrices: return "its matrices are not evenly spaced";
  }
  return "";
}

// `copied` is what the kernel gets to read.
Finding find_copy(const Rehearsal& call, const char* name, Copy copy, const Matrix& copied) {
  if (copy == Copy::none) return {.value = json::boolean(false)};
  const bool is_padded =
      call.problem.x_source.mode == ActQuant::none && copied.row_stride != copied.cols;
  return {json::boolean(true),
          words(name, " is copied first, as ", cause_of(copy, call.device), "; ",
                is_padded ? words("a row stride of ", copied.row_stride, " in aligned memory")
                          : words("a contiguous ", name, " in aligned memory"),
                " would spare that.")};
}

}  // namespace

std::string explanation_json(const Rehearsal& call, const plan::Shortlist& shortlist) {
  std::vector<std::string> reasons;
  const auto note = [&](Finding finding) {
    if (!finding.reason.empty()) reasons.push_back(std::move(finding.reason));
    return std::move(finding.value);
  };
  const Problem& problem = call.problem;
  const Kernel& kernel = call.plan.candidate.kernel();
  const auto all_reasons = [&] {
    if (plan::widens_first(problem, call.plan)) {
      reasons.emplace_back("x is dequantized to bfloat16 first, which its scales leave exact.");
    }
    if (problem.routing.exists()) {
      reasons.push_back(
          words("The plan does not depend on the offsets. Its estimates are for rows routed at "
                "random, which would reach about ",
                whole(likely_experts(problem)), " of the experts."));
    }
    if (problem.w.values.dtype == DType::f32) {
      reasons.push_back(how_float32_is_multiplied(kernel, problem.precision));
    }
    if (call.device.is_cuda && !call.device.runs_sm90) {
      reasons.emplace_back("The fastest kernels need a Hopper GPU and a build for sm_90a.");
    }
    if (call.device.has_fp8_mma() && call.device.code_capability < kFirstFp8Capability) {
      reasons.emplace_back(
          "This build does not use the GPU's FP8 tensor cores; rebuild with "
          "TORCH_CUDA_ARCH_LIST=native.");
    }
    if (shortlist.pattern().empty()) {
      std::ranges::move(advice(problem, call.device), std::back_inserter(reasons));
    }
    std::ranges::transform(reasons, reasons.begin(), json::text);
    return json::array(reasons);
  };

  // A braced list is evaluated in order, which is thus that of the reasons too.
  const Names names = names_in(problem);
  if (kernel.is_handed_over()) {  // and PyTorch chooses the tiles and the grid
    return json::object(
        {{"kernel", note(find_kernel(call, shortlist))},
         {"bound", note(find_bound(call))},
         {"copies_x", note(find_copy(call, names.x, call.copies.x, problem.x.values))},
         {"quantizes_x", note(find_quantizing(call))},
         {"reasons", all_reasons()}});
  }
  const Tile& tile = kernel.tile;
  const Resources block = call.plan.candidate.backend->resources(call.plan.candidate);
  return json::object(
      {{"kernel", note(find_kernel(call, shortlist))},
       {"tile", json::array({json::number(tile.m), json::number(tile.n), json::number(tile.k)})},
       {"stages", json::number(block.stages)},
       {"cluster", json::number(call.plan.candidate.cluster())},
       {"split_k", note(find_split(call))},
       {"grid", std::to_string(call.plan.blocks)},
       {"waves", note(find_waves(call))},
       {"threads", json::number(block.threads)},
       {"shared_bytes", json::number(block.shared_bytes)},
       {"blocks_per_sm", json::number(call.blocks_per_sm)},
       {"bound", note(find_bound(call))},
       {"store", note(find_store(call))},
       {"copies_x", note(find_copy(call, names.x, call.copies.x, problem.x.values))},
       {"copies_w", note(find_copy(call, names.w, call.copies.w, problem.w.values))},
       {"quantizes_x", note(find_quantizing(call))},
       {"reasons", all_reasons()}});
}

std::string idle_explanation_json(const char* reason) {
  return json::object({{"reasons", json::array({json::text(reason)})}});
}

}  // namespace mirgemm::explain
