// Which calls the Hopper kernels can run, and in which grids.
#include "sm90/family.h"

#include <algorithm>

#include "cuda/family.h"
#include "sm90/cost.h"
#include "sm90/epilogue/store.h"
#include "sm90/launch.h"
#include "sm90/layout.h"

namespace mirgemm::sm90 {
namespace {

constexpr bool kWithSm90 = MIRGEMM_WITH_SM90 != 0;

// The weight of the worst routing in a grouped call's cost.
constexpr double kSkewShare = 0.25;

// Then bfloat16 holds the scaled values exactly.
bool is_power_of_two(const ScaleGrid& scale) {
  return scale.data != nullptr && scale.dtype == DType::e8m0;
}

// Where both operands have a scale for every row and 32 of K, promotion is slower than a bfloat16
// product. So such a kernel also takes an FP8 x that can be dequantized first without rounding.
bool can_widen_x(const Kernel& kernel, const Problem& problem) {
  const XSource& source = problem.x_source;
  return kernel.is_fine() && kernel.scaling == Scaling::operand && is_fp8(problem.x.values.dtype) &&
         problem.k() * bytes_of(kernel.x) % kVectorBytes == 0 &&
         (source.mode == ActQuant::none ? is_power_of_two(problem.x.scale) : source.rule.pow2);
}

DType loaded_x_type(const Kernel& kernel, const Problem& problem) {
  return can_widen_x(kernel, problem) ? kernel.x : problem.x.values.dtype;
}

constexpr const char* kStridesTooLarge = "TMA needs strides below 2^40 bytes";

bool has_small_strides(const Operand& operand) {
  const Matrix& matrix = operand.values;
  return std::max({matrix.pitch_bytes(), matrix.transposed().pitch_bytes(),
                   operand.batch_bytes()}) < int64_t{1} << 40;
}

// Whether TMA can load an operand, if one block takes `box_rows` of it.
const char* tma_obstacle(const Kernel& kernel, const Operand& operand, int box_rows) {
  if (!has_small_strides(operand)) return kStridesTooLarge;
  if (operand.has_aligned_rows()) return nullptr;
  if (!kernel.takes_transposed()) return "TMA needs rows that are dense and aligned to 16 bytes";
  if (!operand.has_aligned_cols()) return "TMA needs dense and aligned rows or columns";
  const bool fills_panels = box_rows % panel_width(operand.values.dtype) == 0;
  return fills_panels ? nullptr : "the tile does not divide into transposed panels";
}

const char* quantizer_obstacle(const Candidate& candidate, const Problem& problem) {
  const Kernel& kernel = candidate.kernel();
  if (problem.x_source.mode == ActQuant::none) return "x is not to be quantized";
  if (problem.accum == Accum::invariant) return kNotInvariant;
  if (kernel.producer_quantizes()) {
    if (problem.m() > kernel.tile.m) return "quantizes only one tile's rows";
  } else {
    if (problem.x_source.mode == ActQuant::tensor) return "cannot find the amax of all of x";
    if (kernel.scales_in_loop() && problem.x_source.mode != ActQuant::group) {
      return "quantizes only in groups";
    }
    if (problem.x_source.values.dtype == DType::f32) return "quantizes only a 16-bit x";
    if (problem.k() > int64_t{layout_of(candidate).mainloop.resident_steps} * kernel.tile.k) {
      return "has no room for whole rows of x";
    }
  }
  if (!problem.x_source.values.has_aligned_rows() || problem.k() % kVectorBytes != 0) {
    return "quantizes only aligned rows of x, with K a multiple of 16";
  }
  if (problem.x.scale.varies_along_k() && problem.x.scale.block_cols != kernel.tile.k) {
    return "quantizes only groups of 128";
  }
  return nullptr;
}

const char* scheduler_obstacle(const Candidate& candidate, const Problem& problem,
                               const DeviceInfo& device) {
  const bool is_grouped = candidate.kernel().is_grouped();
  if (is_grouped != problem.routing.exists()) {
    return is_grouped ? "takes only routed rows" : "takes no routed rows";
  }
  if (device.resident_clusters.at(candidate.cluster()) == 0) return "needs more SMs";
  const bool splits_k = candidate.split_k > 1 || candidate.is_stream_k;
  return problem.accum == Accum::invariant && splits_k ? kNotInvariant : nullptr;
}

const char* producer_obstacle(const Candidate& candidate, const Problem& problem) {
  const Kernel& kernel = candidate.kernel();
  const Tile box = candidate.loaded_tile();
  if (kernel.gathers()) {
    if (problem.routing.sources == nullptr) return "takes only rows that it has to gather";
    if (problem.k() % kernel.tile.k != 0) return "gathers only whole K steps";
    if (problem.x.values.pitch_bytes() > INT32_MAX)
      return "gathers only rows below 2^31 bytes apart";
  }
  if (kernel.aligns()) {
    if (problem.w.values.col_stride != 1) return "needs the rows of w dense";
  } else if (kernel.w_is_transposed) {
    if (problem.w.has_aligned_rows() || !problem.w.has_aligned_cols())
      return "takes only a w whose columns are dense and aligned to 16 bytes";
    if (!has_small_strides(problem.w)) return kStridesTooLarge;
  } else if (const char* reason = tma_obstacle(kernel, problem.w, box.n)) {
    return reason;
  }
  if (const char* reason = tma_obstacle(kernel, problem.x, box.m)) return reason;
  return kernel.quantizes() ? quantizer_obstacle(candidate, problem) : nullptr;
}

const char* mainloop_obstacle(const Candidate& candidate, const Problem& problem) {
  const Kernel& kernel = candidate.kernel();
  if (kernel.is_fast() && problem.accum != Accum::fast) return R"(needs accum="fast")";
  // The error grows with K, while the gain, which is mostly a hidden epilogue, shrinks.
  constexpr int kLongestFastK = 8192;
  if (kernel.is_fast() && problem.k() > kLongestFastK) return "K is too long for fast sums";
  if (!problem.scales_hold_for(kernel.chunk_k())) {
    return kernel.is_fine() ? "a scale changes within a chunk of K"
                            : "a scale changes within a K step";
  }
  const ScaleGrid& w_scale = problem.w.scale;
  if (kernel.scaling == Scaling::operand && problem.y.dtype != DType::bf16 &&
      !is_power_of_two(w_scale)) {
    return "only a bfloat16 result has room for rounding w";
  }
  if (w_scale.varies_along_k() && w_scale.block_rows < problem.n() &&
      w_scale.block_rows % layout_of(candidate).scales.segment_rows != 0) {
    return "the scale of w changes within a segment of the tile";
  }
  return nullptr;
}

const char* epilogue_obstacle(const Candidate& candidate, const Problem& problem) {
  const Kernel& kernel = candidate.kernel();
  if (!kernel.fuses()) {
    return problem.weights == 1 || problem.is_fused() || kernel.takes_siblings() ? nullptr
                                                                                 : kOneWeight;
  }
  if (const char* reason = gpu::fusion_obstacle(kernel, problem)) return reason;
  if (choose_store(problem, candidate) != Store::tma) return "needs the rows of y aligned";
  const Matrix& residual = problem.fusion.residual;
  const bool suits = bytes_of(residual.dtype) == 2 && residual.has_aligned_rows() &&
                     residual.cols * 2 % kVectorBytes == 0;
  return residual.data == nullptr || suits ? nullptr : "needs a 16-bit residual with aligned rows";
}

// For each weight alone.
const char* weight_obstacle(const Candidate& candidate, const Problem& problem) {
  const Kernel& kernel = candidate.kernel();
  const DType x = loaded_x_type(kernel, problem);
  if (const char* reason = gpu::tensor_core_obstacle(kernel, problem, x)) return reason;
  if (const char* reason = producer_obstacle(candidate, problem)) return reason;
  return mainloop_obstacle(candidate, problem);
}

// With an odd number of rows of tiles, half the blocks of the last pairs would idle. A folded pair
// must not reach from one weight into the next.
bool should_fold(const Candidate& candidate, const Problem& problem) {
  const Kernel& kernel = candidate.kernel();
  const int64_t tiles_m = ceil_div(problem.m(), kernel.tile.m);
  if (!layout_of(candidate).geometry.can_fold || candidate.sharing_blocks == 1) return false;
  for (int index = 0; index + 1 < problem.weights && !kernel.is_gated(); ++index) {
    if (ceil_div(problem.weight(index).w.values.rows, kernel.tile.n) % 2 != 0) return false;
  }
  return tiles_m > 1 && tiles_m % 2 != 0;
}

Plan plan_for(const Candidate& candidate, const Problem& problem, const DeviceInfo& device) {
  Plan plan = gpu::cover_with_tiles(candidate, problem);
  if (should_fold(candidate, problem)) {
    plan.schedule.is_folded = true;
    plan.blocks = plan.schedule.count() * candidate.cluster();
  }
  plan.is_persistent = candidate.split_k == 1;
  if (plan.is_persistent) {
    int64_t wave_tiles = device.resident_clusters.at(candidate.cluster());
    if (candidate.kernel().mainloop_quantizes() && plan.schedule.tiles_m <= wave_tiles) {
      // In whole columns of tiles, so that all of a block's tiles have the same rows.
      plan.schedule.raster_height = plan.schedule.tiles_m;
      wave_tiles -= wave_tiles % plan.schedule.tiles_m;
    }
    const int64_t tiles = plan.blocks / candidate.cluster();
    const int64_t steps = ceil_div(problem.k(), candidate.kernel().tile.k);
    if (candidate.reduces_apart) {
      plan.stream_k = StreamK::reduced_apart(tiles, wave_tiles, steps);
    } else if (candidate.is_stream_k) {
      plan.stream_k = StreamK::of(tiles, wave_tiles, steps, part_transfer(candidate.kernel()));
    }
    plan.blocks = std::min<int64_t>(plan.stream_k.count(tiles), wave_tiles) * candidate.cluster();
  }
  gpu::estimate(plan, tile_cost(plan, problem, device), problem, device);
  return plan;
}

class HopperBackend final : public Backend {
 public:
  [[nodiscard]] std::vector<Candidate> candidates(int kernel_id) const override {
    if (!kKernels.at(kernel_id).is_hopper()) return {};
    const Candidate alone{.backend = this, .kernel_id = kernel_id};
    std::vector<Candidate> list{alone};
    if (layout_of(alone).producer.can_multicast) list.emplace_back(alone).sharing_blocks = 2;
    if (alone.kernel().scheduler == SchedulerKind::split_k) {
      for (const int parts : {2, 3, 4, 6, 8}) list.emplace_back(alone).split_k = parts;
    }
    if (alone.kernel().scheduler == SchedulerKind::stream_k) {
      for (Candidate candidate : std::vector(list)) {
        candidate.is_stream_k = true;
        list.push_back(candidate);
        // The second kernel applies no scales.
        if (alone.kernel().scaling == Scaling::none)
          list.emplace_back(candidate).reduces_apart = true;
      }
    }
    return list;
  }

  [[nodiscard]] Resources resources(const Candidate& candidate) const override {
    const Layout& layout = layout_of(candidate);
    const int threads = layout.warps * kWarpThreads;
    const Kernel& kernel = candidate.kernel();
    // The launch bounds set this cap on registers.
    return {.threads = threads,
            .stages = layout.producer.stages,
            .shared_bytes = layout.shared_bytes,
            .registers = kernel.is_lean() ? kLeanRegisters
                                          : kSmRegisters / (threads * kernel.blocks_per_sm)};
  }

  [[nodiscard]] const char* obstacle(const Candidate& candidate, const Problem& problem,
                                     const DeviceInfo& device) const override {
    if (!device.runs_sm90) return "needs a Hopper GPU and a build for sm_90a";
    if (const char* reason = weight_obstacle(candidate, problem)) return reason;
    if (const char* reason = scheduler_obstacle(candidate, problem, device)) return reason;
    if (const char* reason = epilogue_obstacle(candidate, problem)) return reason;
    for (int index = 1; index < problem.weights; ++index) {
      if (const char* reason = weight_obstacle(candidate, problem.only(index))) return reason;
    }
    const bool fits = layout_of(candidate).shared_bytes <= device.shared_bytes_per_block;
    return fits ? nullptr : "needs more shared memory";
  }

  [[nodiscard]] Plan lay_out(const Candidate& candidate, const Problem& problem,
                             const DeviceInfo& device) const override {
    Plan plan = plan_for(candidate, problem, device);
    if (problem.routing.experts > 1 && is_fp8(candidate.kernel().x)) {
      // The planner never sees the offsets. Of two kernels that are about as fast when rows spread
      // evenly, it takes the one that is faster when they all go to one expert. A kernel that
      // converts weights has no time to spare for rows that may not come.
      Problem skewed = problem;
      skewed.routing.experts = 1;
      plan.skew_cycles = kSkewShare * (plan_for(candidate, skewed, device).cycles - plan.cycles);
      plan.cycles += plan.skew_cycles;
    }
    return plan;
  }

  void launch(const Problem& problem, const Plan& plan, Runtime& runtime) const override {
    if constexpr (kWithSm90) launch_gemm(problem, plan, runtime);
  }
};

}  // namespace

const Backend& backend() {
  static const HopperBackend instance;
  return instance;
}

}  // namespace mirgemm::sm90
