// The quantizer warps. For a few rows of a float x they take the place of TMA, and fill the stages
// with e4m3 while the first weights are on their way. Every block repeats this work, which is
// quicker than waiting for a kernel that would do it once.
//
// The warps take K steps in turn. Eight lanes cover a row's step, so a warp covers four rows at
// once.
#pragma once

#include "cuda/packet.cuh"
#include "ptx/grid_dependency.cuh"
#include "sm90/tile_walk.cuh"

namespace mirgemm::sm90 {

template <typename C, DType kFrom>
class Quantizer {
 public:
  __device__ Quantizer(const Params& params, SharedMemory<C>& shared, uint32_t warp)
      : params_(params), source_(params.x_source), shared_(shared), warp_(warp) {}

  __device__ void run() {
    const StepRange steps = own_steps<C>(params_);
    uint32_t tiles = 0;
    for (TileScheduler<C> walk(params_, shared_); !walk.done(); walk.next()) ++tiles;
    const auto k_of = [&](uint32_t turn) {
      return (steps.first + turn % max(steps.count, 1)) * C::kTileK + chunk_ * kRunSize;
    };
    uint32_t k = k_of(warp_);

    ptx::wait_for_earlier_kernels();
    Run first_rows = load(first_row_, k);
    find_row_scales();

    // As for the tile loader, one more stage follows the last, and stays empty.
    PipelineState ring(shared_.stage_ring);
    for (uint32_t i = 0; i < warp_; ++i) ring.advance();
    const uint32_t turns = tiles * steps.count;
#pragma unroll 1
    for (uint32_t turn = warp_; turn <= turns; turn += kQuantizerWarps) {
      const uint32_t next_k = k_of(turn + kQuantizerWarps);
      Run run = first_rows;
      first_rows = load(first_row_, next_k);
      ring.producer_acquire();
#pragma unroll 1
      for (uint32_t top = 0; top < params_.m && turn < turns; top += kRowsAtOnce) {
        const Run next_rows = load(top + kRowsAtOnce + first_row_, k);
        encode(run, top + first_row_, k, ring.slot());
        run = next_rows;
      }
      cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
      ring.producer_commit();
      for (int i = 1; i < kQuantizerWarps; ++i) ring.advance();
      k = next_k;
    }
  }

 private:
  static constexpr int kThreads = kQuantizerWarps * ptx::kWarpSize;
  static constexpr int kRunSize = kVectorBytes;
  static constexpr int kRowLanes = C::kTileK / kRunSize;
  static constexpr int kRowsAtOnce = ptx::kWarpSize / kRowLanes;

  // A warp must not get a lap ahead of the ring, as a barrier's phase is only one bit.
  static_assert(C::kStages >= kQuantizerWarps);

  using Run = gpu::Packet<kFrom, kRunSize>;

  // Zeros beyond x, which has aligned rows of whole runs.
  __device__ Run load(uint32_t row, uint32_t k) const {
    if (row >= params_.m || k >= source_.values.cols) return {};
    return reinterpret_cast<const Run*>(source_.values.row_data(row))[k / kRunSize];
  }

  // Lane i gets this warp's part of row i's amax. Magnitudes order as their bits do.
  __device__ uint32_t scan_rows() const {
    constexpr int kAtOnce = 16 / bytes_of(kFrom);
    constexpr int kStride = kThreads * kRunSize;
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
        runs[i] = load(row, k + thread_ * kRunSize);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const uint32_t bits = __reduce_max_sync(ptx::kAllLanes, __float_as_uint(runs[i].amax()));
        if (rows[i] == ptx::lane_index()) own_bits = max(own_bits, bits);
      }
    }
    return own_bits;
  }

  // Of every mode but "group", whose scales are the K loop's.
  __device__ void find_row_scales() {
    auto& data = shared_.quantizer;
    const uint32_t row = ptx::lane_index() % C::kTileM;
    float scale = 1.0F;
    if (source_.mode == ActQuant::given) {
      scale = params_.scales.x_epilogue.at(/*expert=*/0, /*row=*/0);
    } else if (source_.mode != ActQuant::group) {
      uint32_t bits = scan_rows();
      if (ptx::lane_index() < C::kTileM) data.amax_bits[row][warp_] = bits;
      ptx::sync_warpgroup(kQuantizerGroup);
#pragma unroll
      for (const uint32_t part : data.amax_bits[row]) bits = max(bits, part);
      if (source_.mode == ActQuant::tensor) bits = __reduce_max_sync(ptx::kAllLanes, bits);
      scale = source_.rule.scale(__uint_as_float(bits));
    }
    // The consumers see this once they have the first stage.
    if (warp_ == 0 && ptx::lane_index() < C::kTileM) data.epilogue_scales[row] = scale;
    row_inverses_ = 1.0F / scale;
  }

  __device__ void encode(const Run& run, uint32_t row, uint32_t k, uint32_t slot) const {
    float inverse = __shfl_sync(ptx::kAllLanes, row_inverses_, row);
    if constexpr (C::kScalesInLoop) {
      float scale = 1.0F;
      if (source_.mode == ActQuant::group) {
        float amax = run.amax();
#pragma unroll
        for (int distance = kRowLanes / 2; distance > 0; distance /= 2) {
          amax = fmaxf(amax, __shfl_xor_sync(ptx::kAllLanes, amax, distance));
        }
        scale = source_.rule.scale(amax);
        inverse = 1.0F / scale;
      }
      if (chunk_ == 0) shared_.quantizer.loop_scales[slot][row] = scale;
    }
    if (k >= source_.values.cols)
      inverse = 0;  // a given scale of 0 must not make NaN of the padding
    using Encoded = gpu::Packet<C::kXType, kRunSize>;
    *reinterpret_cast<Encoded*>(shared_.stages[slot].x[0] +
                                swizzled_offset(row, chunk_ * kRunSize)) =
        run.template quantized<C::kXType>(inverse);
  }

  const Params& params_;
  const XSource& source_;
  SharedMemory<C>& shared_;
  uint32_t warp_;
  uint32_t thread_ = warp_ * ptx::kWarpSize + ptx::lane_index();
  uint32_t first_row_ = ptx::lane_index() / kRowLanes;
  uint32_t chunk_ = ptx::lane_index() % kRowLanes;
  float row_inverses_;  // lane i holds row i's
};

template <typename C>
__device__ inline void quantize_x(const Params& params, SharedMemory<C>& shared, uint32_t warp) {
  switch (params.x_source.values.dtype) {
    case DType::bf16: return Quantizer<C, DType::bf16>(params, shared, warp).run();
    case DType::f16: return Quantizer<C, DType::f16>(params, shared, warp).run();
    default: return Quantizer<C, DType::f32>(params, shared, warp).run();
  }
}

}  // namespace mirgemm::sm90
