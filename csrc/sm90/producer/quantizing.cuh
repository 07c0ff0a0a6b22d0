// The producer for a few rows of a float x. TMA loads w, and four helper warps quantize x into the
// stages while the first weights are on their way. Every block repeats this work, which is quicker
// than waiting for a kernel that would do it once.
//
// The helper warps take K steps in turn, so a stage is full once TMA's bytes and one of them have
// arrived. Eight lanes cover a row's step, and a warp four rows in a pass. A lone warp is bound by
// latency, so with more rows it works on several passes at once.
#pragma once

#include "cuda/packet.cuh"
#include "quantize/reduce.cuh"
#include "sm90/producer/tma.cuh"

namespace mirgemm::sm90 {

template <typename Scheduler, ProducerLayout kLayout>
class QuantizingProducer : public TmaProducer<Scheduler, kLayout, TmaLoads::only_w> {
  using Base = TmaProducer<Scheduler, kLayout, TmaLoads::only_w>;
  static constexpr bool kHasStepScales = kLayout.has_step_scales;

 public:
  using Base::kHelperWarps;
  using Base::kStages;
  using typename Base::Shape;

  static constexpr bool kEveryLaneReleases = kHasStepScales;
  static_assert(!kLayout.can_multicast && Shape::kConsumerWarps == kWarpgroupWarps);

  struct alignas(kVectorBytes) State {
    uint32_t amax_bits[Shape::kM][kHelperWarps];
    float step_scales[kStages][Shape::kM];  // guarded with the stage
    float row_scales[Shape::kM];            // written before the first stage is full
    PipelineBarriers<kStages> barriers;
  };

  __device__ static void init(const Params& /*params*/, State& state, uint32_t reading_warps) {
    state.barriers.init(1 + ptx::kWarpSize,
                        reading_warps * (kEveryLaneReleases ? ptx::kWarpSize : 1));
  }

  __device__ static const float* row_scales(const State& state) { return state.row_scales; }
  __device__ static const float* step_scales(const State& state, uint32_t stage) {
    return state.step_scales[stage];
  }

  __device__ static void help(const Params& params, Shared<QuantizingProducer> shared,
                              typename Scheduler::State& work, uint32_t warp) {
    switch (params.sources.x.values.dtype) {
      case DType::bf16: return Quantizer<DType::bf16>(params, shared, warp).run(work);
      case DType::f16: return Quantizer<DType::f16>(params, shared, warp).run(work);
      default: return Quantizer<DType::f32>(params, shared, warp).run(work);
    }
  }

 private:
  template <DType kFrom>
  class Quantizer;
};

template <typename Scheduler, ProducerLayout kLayout>
template <DType kFrom>
class QuantizingProducer<Scheduler, kLayout>::Quantizer {
 public:
  __device__ Quantizer(const Params& params, Shared<QuantizingProducer> shared, uint32_t warp)
      : params_(params), source_(params.sources.x), shared_(shared), warp_(warp) {}

  __device__ void run(typename Scheduler::State& work) {
    constexpr int kMostPasses = 8 / bytes_of(kFrom);  // that the registers hold, twice
    params_.m <= kPassRows ? run<1>(work) : run<kMostPasses>(work);
  }

 private:
  // All of a block's tiles have the same rows of x, and the same K steps.
  template <int kPasses>
  __device__ void run(typename Scheduler::State& work) {
    Scheduler scheduler(params_, work);
    const WorkTile first = scheduler.tile();
    uint32_t tiles = 0;
    for (; !scheduler.done(); scheduler.next()) ++tiles;
    const auto k_of = [&](uint32_t step) {
      return (first.k_begin + step % max(first.k_steps(), 1)) * Shape::kK + row_lane_ * kRunSize;
    };
    uint32_t k = k_of(warp_);

    ptx::wait_for_earlier_kernels();
    Runs<kPasses> first_rows = load_passes<kPasses>(0, k);
    find_row_scales();

    PipelineState pipeline(shared_.state.barriers);
    for (uint32_t i = 0; i < warp_; ++i) pipeline.advance();
    // Steps are counted through all tiles. The one past the last is the stage that holds nothing.
    const uint32_t steps = tiles * first.k_steps();
#pragma unroll 1
    for (uint32_t step = warp_; step <= steps; step += kHelperWarps) {
      const uint32_t next_k = k_of(step + kHelperWarps);
      Runs<kPasses> runs = first_rows;
      first_rows = load_passes<kPasses>(0, next_k);
      pipeline.producer_acquire();
#pragma unroll 1
      for (uint32_t top = 0; step < steps; runs = load_passes<kPasses>(top, k)) {
        encode(runs, top, k, pipeline.stage());
        top += kPasses * kPassRows;
        if (kPasses == 1 || top >= Shape::kM || top >= params_.m) break;
      }
      cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
      pipeline.producer_commit();
      for (int i = 1; i < kHelperWarps; ++i) pipeline.advance();
      k = next_k;
    }
  }

  static constexpr int kRunSize = kVectorBytes;  // values that a lane takes at a time
  static constexpr int kRowLanes = Shape::kK / kRunSize;
  static constexpr int kPassRows = ptx::kWarpSize / kRowLanes;
  static constexpr int kNamedBarrier = 2;  // for ptx::sync_warpgroup; the consumers have 0

  // A barrier's phase is only one bit, so no warp may get a whole round of stages ahead.
  static_assert(kStages >= kHelperWarps);

  using Run = gpu::Packet<kFrom, kRunSize>;

  template <int kPasses>
  struct Runs {
    Run of_pass[kPasses];
  };

  // x has aligned rows of whole runs. Beyond K this gives zeros. Rows beyond x repeat its last, as
  // the scale of zeros would take division's slow path.
  __device__ Run load(uint32_t row, uint32_t k) const {
    if (k >= source_.values.cols) return {};
    return reinterpret_cast<const Run*>(
        source_.values.row_data(min(row, params_.m - 1)))[k / kRunSize];
  }

  template <int kPasses>
  __device__ Runs<kPasses> load_passes(uint32_t top, uint32_t k) const {
    Runs<kPasses> runs;
#pragma unroll
    for (int i = 0; i < kPasses; ++i) runs.of_pass[i] = load(row_of(top, i), k);
    return runs;
  }

  __device__ uint32_t row_of(uint32_t top, uint32_t pass) const {
    return top + pass * kPassRows + first_row_;
  }

  // Lane i gets this warp's part of row i's amax. Magnitudes order as their bits do.
  __device__ uint32_t scan_rows() const {
    constexpr int kAtOnce = 16 / bytes_of(kFrom);
    constexpr int kStride = kWarpgroupThreads * kRunSize;
    const auto move_on = [&](uint32_t& row, uint32_t& k) {
      k += kStride;
      if (k >= source_.values.cols) k = 0, ++row;
    };
    uint32_t own_bits = 0;
#pragma unroll 1
    for (uint32_t row = 0, k = 0; row < params_.m;) {
      Run runs[kAtOnce];
      uint32_t rows[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i, move_on(row, k)) {
        rows[i] = row;
        runs[i] = row < params_.m ? load(row, k + thread_ * kRunSize) : Run{};
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const uint32_t bits = __reduce_max_sync(ptx::kAllLanes, __float_as_uint(runs[i].amax()));
        if (rows[i] == ptx::lane_index()) own_bits = max(own_bits, bits);
      }
    }
    return own_bits;
  }

  // With act_quant="group" they are 1, as each K step has scales of its own.
  __device__ void find_row_scales() {
    State& state = shared_.state;
    const uint32_t row = ptx::lane_index() % Shape::kM;
    float scale = 1.0F;
    if (source_.mode == ActQuant::given) {
      scale = params_.x_scales.epilogue.at(/*expert=*/0, /*row=*/0);
    } else if (source_.mode != ActQuant::group) {
      uint32_t bits = scan_rows();
      if (ptx::lane_index() < Shape::kM) state.amax_bits[row][warp_] = bits;
      ptx::sync_warpgroup(kNamedBarrier);
#pragma unroll
      for (const uint32_t part : state.amax_bits[row]) bits = max(bits, part);
      if (source_.mode == ActQuant::tensor) bits = __reduce_max_sync(ptx::kAllLanes, bits);
      scale = source_.rule.scale(__uint_as_float(bits));
    }
    if (warp_ == 0 && ptx::lane_index() < Shape::kM) state.row_scales[row] = scale;
    row_inverses_ = 1.0F / scale;
  }

  // Dividing is slow, so each of a row's lanes finds the scale of one pass.
  template <int kPasses>
  __device__ void encode(const Runs<kPasses>& runs, uint32_t top, uint32_t k,
                         uint32_t stage) const {
    const uint32_t own_row = row_of(top, row_lane_ % kPasses);
    float own_inverse = __shfl_sync(ptx::kAllLanes, row_inverses_, own_row);
    if constexpr (kHasStepScales) {
      float scale = 1.0F;
      if (source_.mode == ActQuant::group) {
        float amaxes[kPasses];
#pragma unroll
        for (int i = 0; i < kPasses; ++i) amaxes[i] = runs.of_pass[i].amax();
        scale = source_.rule.scale(gpu::lanes_max(amaxes, kRowLanes));
        own_inverse = 1.0F / scale;
      }
      if (row_lane_ < kPasses) shared_.state.step_scales[stage][own_row] = scale;
    }
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      float inverse = own_inverse;
      if (kPasses > 1) inverse = __shfl_sync(ptx::kAllLanes, own_inverse, i, kRowLanes);
      // A given scale of 0 has an infinite inverse, which would make NaN of the zeros beyond K.
      if (k >= source_.values.cols) inverse = 0;
      using Encoded = gpu::Packet<Shape::kXType, kRunSize>;
      *reinterpret_cast<Encoded*>(shared_.buffers[stage].x[0] +
                                  swizzled_offset(row_of(top, i), row_lane_ * kRunSize)) =
          runs.of_pass[i].template quantized<Shape::kXType>(inverse);
    }
  }

  const Params& params_;
  const XSource& source_;
  Shared<QuantizingProducer> shared_;
  uint32_t warp_;
  uint32_t thread_ = warp_ * ptx::kWarpSize + ptx::lane_index();
  uint32_t first_row_ = ptx::lane_index() / kRowLanes;
  uint32_t row_lane_ = ptx::lane_index() % kRowLanes;
  float row_inverses_;  // lane i holds row i's
};

}  // namespace mirgemm::sm90
