#include "plan/explanation.h"

#include <algorithm>
#include <iterator>
#include <utility>
#include <vector>

#include "plan/advice.h"
#include "plan/cost.h"
#include "plan/occupancy.h"
#include "plan/text.h"
#include "sm90/store.h"

namespace mirgemm::plan {
namespace {

// A field of the plan, and the sentence that accounts for it, if it needs one.
struct Finding {
  std::string value = "null";
  std::string reason{};
};

const char* summary_of(Family family) {
  switch (family) {
    case Family::sm90: return "TMA feeds Hopper's tensor cores with large tiles of x and w";
    case Family::sm90_swapped:
      return "TMA feeds Hopper's tensor cores with w and x swapped, which suits a narrow or float "
             "x";
    case Family::portable_mma: return "it uses tensor cores, and takes w in any layout";
    case Family::portable_stream: return "it streams w from memory straight to the tensor cores";
    case Family::portable_fma: return "it takes any call, but uses no tensor cores";
    case Family::cpu_dot:
      return "it takes dot products with the rows of w, which suits few rows of x";
    case Family::cpu_panel: return "it decodes w a panel at a time, for all rows of x to share";
  }
  return "";
}

Finding find_kernel(const Rehearsal& call, const Shortlist& shortlist) {
  const Problem& problem = call.problem;
  const std::string among =
      shortlist.pattern().empty() ? "" : words(" of those that match \"", shortlist.pattern(), '"');
  return {json::text(call.plan.candidate.name()),
          words("For M = ", problem.m(), ", N = ", problem.n(), " and K = ", problem.k(),
                ", this kernel has the lowest estimated time", among,
                " that the call allows: ", summary_of(call.plan.candidate.kernel().family), '.')};
}

Finding find_split(const Rehearsal& call) {
  const Candidate& candidate = call.plan.candidate;
  Finding split{.value = json::number(candidate.split_k)};
  if (candidate.split_k > 1) {
    split.reason = words("To spread the work over the ", call.device.processors, " SMs, ",
                         candidate.split_k, " blocks split the K of each tile.");
  } else if (candidate.sharing_blocks > 1) {
    split.reason = words("Blocks work in pairs, which share their loads of ",
                         sm90::Layout(candidate.kernel()).is_swapped ? "x." : "w.");
  }
  return split;
}

Finding find_waves(const Rehearsal& call) {
  const Plan& plan = call.plan;
  if (!call.device.is_cuda) return {.value = "0"};
  const int64_t tiles = plan.schedule.count();
  const int64_t places = wave_tiles(plan, call.device, call.blocks_per_sm);
  const int64_t waves = ceil_div(tiles, places);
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
  const auto [arithmetic, memory] = gpu_load(call.plan, call.problem, call.device);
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
    return Finding{direct, words("Threads store y without TMA, as ", cause..., '.')};
  };
  switch (sm90::choose_store(call.problem, candidate, sm90::Layout(kernel))) {
    case sm90::Store::tma: return {.value = json::text("tma")};
    case sm90::Store::split_sums: return because("each block finishes only part of a tile");
    case sm90::Store::narrow_tile: return because("a tile has only ", kernel.tile.m, " rows");
    case sm90::Store::wide_values: return because("this kernel stages only 16-bit results");
    case sm90::Store::unaligned_rows:
      return because("N = ", call.problem.n(), " gives it rows of ",
                     sm90::output_matrix(call.problem).pitch_bytes(),
                     " bytes, which is not a multiple of 16");
  }
  return {};
}

Finding find_quantizing(const Rehearsal& call) {
  if (quantizes_first(call.problem, call.plan)) {
    return {json::text("before"), "x is quantized in a pass of its own, before this kernel."};
  }
  if (!call.plan.candidate.kernel().quantizes) return {};
  return {json::text("inside"), "x is quantized inside this kernel, which saves a launch."};
}

Finding find_copy(const Rehearsal& call) {
  if (!call.copies_x) return {.value = json::boolean(false)};
  return {
      json::boolean(true),
      call.problem.x_source.mode == ActQuant::none
          ? words("x is copied first, as its rows are not dense, evenly spaced and aligned to 16 "
                  "bytes; a row stride of ",
                  call.problem.x.values.row_stride, " in aligned memory would spare that.")
          : "x is copied first, as its rows are not evenly spaced; a contiguous x would spare "
            "that."};
}

}  // namespace

std::string explanation_json(const Rehearsal& call, const Shortlist& shortlist) {
  std::vector<std::string> reasons;
  const auto note = [&](Finding finding) {
    if (!finding.reason.empty()) reasons.push_back(std::move(finding.reason));
    return std::move(finding.value);
  };
  const auto all_reasons = [&] {
    if (call.device.is_cuda && !call.device.runs_sm90) {
      reasons.emplace_back("The fastest kernels need a Hopper GPU and a build for sm_90a.");
    }
    if (shortlist.pattern().empty()) {
      std::ranges::move(advice(call.problem, call.device), std::back_inserter(reasons));
    }
    std::ranges::transform(reasons, reasons.begin(), json::text);
    return json::array(reasons);
  };

  // A braced list is evaluated in order, which is thus that of the reasons too.
  const Kernel& kernel = call.plan.candidate.kernel();
  const Tile& tile = kernel.tile;
  return json::object(
      {{"kernel", note(find_kernel(call, shortlist))},
       {"tile", json::array({json::number(tile.m), json::number(tile.n), json::number(tile.k)})},
       {"stages", json::number(stages(kernel))},
       {"cluster", json::number(call.plan.candidate.cluster())},
       {"split_k", note(find_split(call))},
       {"grid", std::to_string(call.plan.blocks)},
       {"waves", note(find_waves(call))},
       {"threads", json::number(threads(kernel))},
       {"shared_bytes", json::number(shared_bytes(kernel))},
       {"blocks_per_sm", json::number(call.blocks_per_sm)},
       {"bound", note(find_bound(call))},
       {"store", note(find_store(call))},
       {"copies_x", note(find_copy(call))},
       {"quantizes_x", note(find_quantizing(call))},
       {"reasons", all_reasons()}});
}

std::string empty_explanation_json() {
  return json::object(
      {{"reasons", json::array({json::text("The output is empty, so nothing runs.")})}});
}

}  // namespace mirgemm::plan
