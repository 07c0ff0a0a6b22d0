#include "plan/planner.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <stdexcept>

#include "plan/cost.h"
#include "portable/layout.h"
#include "sm90/layout.h"

namespace mirgemm::plan {
namespace {

// Then bfloat16 holds the scaled values exactly.
bool is_power_of_two(const ScaleGrid& scale) {
  return scale.data != nullptr && scale.dtype == DType::e8m0;
}

// Scales of both operands in every row and chunk make promotion slower than a bfloat16 product.
bool can_widen_x(const Kernel& kernel, const Problem& problem) {
  const XSource& source = problem.x_source;
  return kernel.is_fine() && kernel.scaling == Scaling::operand && is_fp8(problem.x.values.dtype) &&
         problem.k() * bytes_of(kernel.x) % kVectorBytes == 0 &&
         (source.mode == ActQuant::none ? is_power_of_two(problem.x.scale) : source.rule.pow2);
}

const char* quantizer_obstacle(const Kernel& kernel, const Problem& problem) {
  if (problem.x_source.mode == ActQuant::none) return "x is not to be quantized";
  if (problem.m() > kernel.tile.m) return "quantizes only one tile's rows";
  if (!problem.x_source.values.has_aligned_rows() || problem.k() % kVectorBytes != 0) {
    return "quantizes only aligned rows of x, with K a multiple of 16";
  }
  if (problem.x.scale.varies_along_k() && problem.x.scale.block_cols != kernel.tile.k) {
    return "quantizes only groups of 128";
  }
  return nullptr;
}

// Whether TMA can load an operand, if one block takes `box_rows` of it.
const char* tma_obstacle(const Kernel& kernel, const Operand& operand, int box_rows) {
  constexpr int64_t kPitchLimit = int64_t{1} << 40;
  const Matrix& matrix = operand.values;
  if (std::max({matrix.pitch_bytes(), matrix.transposed().pitch_bytes(), operand.batch_bytes()}) >=
      kPitchLimit) {
    return "TMA needs strides below 2^40 bytes";
  }
  if (operand.has_aligned_rows()) return nullptr;
  if (!kernel.takes_transposed()) return "TMA needs rows that are dense and aligned to 16 bytes";
  if (!operand.has_aligned_cols()) return "TMA needs dense and aligned rows or columns";
  const bool fills_panels = box_rows % sm90::panel_width(matrix.dtype) == 0;
  return fills_panels ? nullptr : "the tile does not divide into transposed panels";
}

const char* sm90_obstacle(const Candidate& candidate, const Problem& problem) {
  const Kernel& kernel = candidate.kernel();
  if (kernel.grouped != problem.routing.exists()) {
    return kernel.grouped ? "takes only routed rows" : "takes no routed rows";
  }
  const Tile box = candidate.loaded_tile();
  if (kernel.is_fast && problem.accum != Accum::fast) return R"(needs accum="fast")";
  // The error grows with K, while the gain, which is mostly a hidden epilogue, shrinks.
  constexpr int kLongestFastSum = 8192;
  if (kernel.is_fast && problem.k() > kLongestFastSum) return "K is too long for fast sums";
  if (kernel.aligns) {
    if (problem.w.values.col_stride != 1) return "needs the rows of w dense";
  } else if (const char* reason = tma_obstacle(kernel, problem.w, box.n)) {
    return reason;
  }
  if (const char* reason = tma_obstacle(kernel, problem.x, box.m)) return reason;
  if (!problem.scales_hold_for(kernel.chunk_k())) {
    return kernel.is_fine() ? "a scale changes within a chunk of K"
                            : "a scale changes within a K step";
  }
  if (kernel.scaling == Scaling::operand && problem.y.dtype != DType::bf16 &&
      !is_power_of_two(problem.w.scale)) {
    return "only a bfloat16 result has room for rounding w";
  }
  if (problem.w.scale.varies_along_k() && problem.w.scale.block_rows < problem.n() &&
      problem.w.scale.block_rows % sm90::Layout(kernel).segment_rows != 0) {
    return "the scale of w changes within a segment of the tile";
  }
  return kernel.quantizes ? quantizer_obstacle(kernel, problem) : nullptr;
}

const char* tensor_core_obstacle(const Candidate& candidate, const Problem& problem) {
  const Kernel& kernel = candidate.kernel();
  if ((kernel.x != problem.x.values.dtype && !can_widen_x(kernel, problem)) ||
      kernel.w != problem.w.values.dtype) {
    return "compiled for other operand types";
  }
  if (kernel.rounds_to_tf32() && problem.precision != Precision::tf32) return "rounds to TF32";
  if (problem.k() == 0) return "K is 0";
  if (kernel.scaling == Scaling::epilogue && problem.scales_vary_along_k()) {
    return "scales vary along K";
  }
  if (kernel.is_hopper()) return sm90_obstacle(candidate, problem);
  if (kernel.family == Family::portable_mma) {
    return problem.scales_hold_for(portable::kChunkK) ? nullptr
                                                      : "block widths must be multiples of 32";
  }
  if (!problem.w.has_aligned_rows()) {
    return "vector loads need the rows of w dense and aligned to 16 bytes";
  }
  return problem.scales_hold_for(kernel.tile.k) ? nullptr : "block widths must be multiples of 128";
}

bool suits_every_m(const Candidate& candidate) {
  const Kernel& kernel = candidate.kernel();
  return kernel.family != Family::portable_stream && kernel.family != Family::cpu_dot &&
         !kernel.quantizes && candidate.split_k == 1;
}

// The rows of tiles in a grouped product: at most, and if rows find their experts at random.
int64_t most_strips(const Problem& problem, int tile_rows) {
  const int64_t experts = std::min(problem.routing.experts, problem.m());
  return (problem.m() + (experts * (tile_rows - 1))) / tile_rows;
}

int64_t likely_strips(const Problem& problem, int tile_rows) {
  const double experts = likely_experts(problem);
  const double strips =
      std::max(experts, (static_cast<double>(problem.m()) / tile_rows) + (experts / 2));
  return std::min<int64_t>(std::llround(strips), most_strips(problem, tile_rows));
}

}  // namespace

double likely_experts(const Problem& problem) {
  const auto experts = static_cast<double>(problem.routing.experts);
  return experts * (1 - std::pow(1 - (1 / experts), static_cast<double>(problem.m())));
}

bool sum_alike(const Kernel& a, const Kernel& b) {
  return a.family == b.family && a.scaling == b.scaling && a.grain == b.grain && a.isa == b.isa;
}

bool quantizes_first(const Problem& problem, const Plan& plan) {
  return problem.x_source.mode != ActQuant::none && !plan.candidate.kernel().quantizes;
}

bool widens_first(const Problem& problem, const Kernel& kernel) {
  return kernel.is_hopper() && kernel.x != problem.x.values.dtype;
}

int shared_bytes(const Kernel& kernel) {
  switch (kernel.family) {
    case Family::sm90:
    case Family::sm90_swap_ab: return sm90::Layout(kernel).shared_bytes;
    case Family::portable_mma: return portable::mma_shared_bytes(kernel);
    case Family::portable_stream: return portable::stream_shared_bytes(kernel);
    case Family::portable_fma: return portable::fma_shared_bytes(kernel);
    default: return 0;
  }
}

int stages(const Kernel& kernel) {
  return kernel.is_hopper() ? sm90::Layout(kernel).stages : kernel.stages;
}

const char* obstacle(const Candidate& candidate, const Problem& problem, const DeviceInfo& device) {
  const Kernel& kernel = candidate.kernel();
  if (kernel.is_cuda() != device.is_cuda) return "runs on another kind of device";
  if (kernel.isa > device.isa) return "the processor lacks this instruction set";
  if (kernel.is_hopper() && !device.runs_sm90) {
    return "needs a Hopper GPU and a build for sm_90a";
  }
  if (kernel.uses_tensor_cores()) {
    if (const char* reason = tensor_core_obstacle(candidate, problem)) return reason;
  }
  if (shared_bytes(kernel) > device.shared_bytes_per_block) return "needs more shared memory";
  if (kernel.is_hopper() && device.resident_clusters.at(candidate.cluster()) == 0) {
    return "needs more SMs";
  }
  if (problem.accum == Accum::invariant && !suits_every_m(candidate)) {
    return "invariant sums need a kernel that suits every M";
  }
  return nullptr;
}

Plan lay_out(const Candidate& candidate, const Problem& problem, const DeviceInfo& device) {
  const Kernel& kernel = candidate.kernel();
  Plan plan;
  plan.candidate = candidate;
  if (!kernel.is_cuda()) {
    plan.cycles = cpu_cycles(kernel, problem, device);
    return plan;
  }
  const Tile tile = candidate.cluster_tile();
  plan.schedule = TileSchedule::cover(problem.m(), problem.n(), tile.m, tile.n, problem.batches);
  int64_t clusters = plan.schedule.count();
  if (problem.routing.exists()) {
    plan.schedule.tiles_m = static_cast<uint32_t>(likely_strips(problem, tile.m));
    clusters = most_strips(problem, tile.m) * plan.schedule.tiles_n;
  }
  if (candidate.is_persistent()) {
    clusters = std::min<int64_t>(clusters, device.resident_clusters.at(candidate.cluster()));
  }
  plan.blocks = clusters * candidate.cluster();
  plan.cycles = gpu_cycles(plan, problem, device);
  return plan;
}

Plan choose(const Problem& problem, const DeviceInfo& device, const Shortlist& shortlist) {
  std::optional<Plan> best;
  const char* last_obstacle = "no kernel has such a name";
  for (const Candidate& candidate : shortlist.candidates()) {
    if (const char* reason = obstacle(candidate, problem, device)) {
      last_obstacle = reason;
      continue;
    }
    if (best && problem.accum == Accum::invariant &&
        !sum_alike(candidate.kernel(), best->candidate.kernel())) {
      continue;
    }
    const Plan plan = lay_out(candidate, problem, device);
    if (!best || plan.cycles < best->cycles) best = plan;
  }
  if (!best) {
    throw std::runtime_error("mirgemm: no kernel that matches \"" + shortlist.pattern() +
                             "\" can run this call: " + last_obstacle);
  }
  return *best;
}

CpuIsa choose_isa(const DeviceInfo& device, const Shortlist& shortlist) {
  if (shortlist.pattern().empty()) return device.isa;
  std::optional<CpuIsa> widest;
  for (const Candidate& candidate : shortlist.candidates()) {
    const Kernel& kernel = candidate.kernel();
    if (!kernel.is_cuda() && kernel.isa <= device.isa) {
      widest = std::max(widest.value_or(kernel.isa), kernel.isa);
    }
  }
  return widest.value_or(device.isa);
}

}  // namespace mirgemm::plan
