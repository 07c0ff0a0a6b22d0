// Makes wgmma's FP8 fragments of a 16-bit x in the stages. A thread has two rows, eight apart, and
// four neighbouring values in every 16 of K. So the four lanes of a quad share their rows' scales.
#pragma once

#include "cuda/packet.cuh"
#include "ptx/grid_dependency.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/part.cuh"

namespace mirgemm::sm90 {

template <typename Producer>
class RowQuantizer {
  using Shape = typename Producer::Shape;

  static constexpr int kQuadLanes = 4;
  static constexpr int kRunSize = 4;  // neighbouring values, which become one word of a fragment
  static constexpr int kRunStride = kQuadLanes * kRunSize;
  static constexpr int kRuns = Shape::kK / kRunStride;
  static constexpr int kValueBytes = bytes_of(Shape::kXType);

 public:
  static constexpr int kFragments = Shape::kK / ptx::kWgmmaRowBytes;
  using Fragments = ptx::Fragment[kFragments];

  // A thread's values in one K step.
  struct Rows {
    __device__ void raise(float2& amax) const {
      amax = {fmaxf(amax.x, values[0].amax()), fmaxf(amax.y, values[1].amax())};
    }

    gpu::Packet<Shape::kXType, kRuns * kRunSize> values[2];
  };

  struct RowScales {
    float2 values;
    float2 inverses;
  };

  struct Step {
    gpu::Packet<DType::e4m3, kRuns * kRunSize> codes[2];
    float2 scales;
  };

  __device__ static RowScales fixed(float scale) {
    const float inverse = 1.0F / scale;
    return {.values = {scale, scale}, .inverses = {inverse, inverse}};
  }

  __device__ RowQuantizer(const Params& params, const typename Producer::Buffers& stages,
                          uint32_t warp)
      : params_(params), stages_(stages), row_(warp * kWarpRows + ptx::lane_index() / kQuadLanes) {}

  // The swizzle puts a run of two neighbouring rows in the same banks. So odd rows fetch each pair
  // of fragments in reverse, and arrange() puts that right.
  __device__ Rows fetch(uint32_t stage) const {
    constexpr int kPanelRuns = kRuns / Producer::kXPanels;
    Rows rows;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const uint32_t byte = (run % kPanelRuns * kRunStride + quad_lane() * kRunSize) * kValueBytes;
      const uint8_t* place = stages_[stage].x[run / kPanelRuns] +
                             swizzled_offset(row_, byte ^ (row_ % 2 * kSwizzleBytes / 2));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto words = *reinterpret_cast<const uint2*>(place + half * kAtomBytes);
        rows.values[half].words[2 * run] = words.x;
        rows.values[half].words[2 * run + 1] = words.y;
      }
    }
    return rows;
  }

  // This thread's part of its rows' amax from `first_k` on, out of global memory.
  __device__ float2 amax_from(uint32_t tile_row, uint32_t first_k) const {
    using Vector = gpu::Packet<Shape::kXType>;
    constexpr int kLoadsInFlight = 12;  // for each row
    constexpr int kStride = kQuadLanes * gpu::kPacketSize;
    const Matrix& x = params_.producer.x_source.values;
    const auto row_at = [&](uint32_t row) {
      return reinterpret_cast<const Vector*>(x.row_data(min(tile_row + row, params_.m - 1)));
    };
    const Vector* const rows[]{row_at(row_), row_at(row_ + kAtomRows)};

    ptx::wait_for_earlier_kernels();
    float amax[2]{};
#pragma unroll 1
    for (uint32_t k = first_k; k < params_.k; k += kLoadsInFlight * kStride) {
      Vector vectors[kLoadsInFlight][2]{};
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const uint32_t own_k = k + i * kStride + quad_lane() * gpu::kPacketSize;
        if (own_k >= params_.k) continue;
        for (int half = 0; half < 2; ++half)
          vectors[i][half] = rows[half][own_k / gpu::kPacketSize];
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        for (int half = 0; half < 2; ++half)
          amax[half] = fmaxf(amax[half], vectors[i][half].amax());
      }
    }
    return {amax[0], amax[1]};
  }

  // For whole warps, with each thread's part of its rows' amax. Dividing is slow, so even lanes do
  // that for the first row, and odd ones for the second.
  __device__ RowScales scales_for(float2 part) const {
    const bool is_odd = quad_lane() % 2 == 1;
    float amax = fmaxf(is_odd ? part.y : part.x, from_lane(is_odd ? part.x : part.y, 1));
    amax = fmaxf(amax, from_lane(amax, 2));
    const float scale = params_.producer.x_source.rule.scale(amax);
    const auto of_both = [&](float own) {
      const float other = from_lane(own, 1);
      return is_odd ? float2{other, own} : float2{own, other};
    };
    return {.values = of_both(scale), .inverses = of_both(1.0F / scale)};
  }

  __device__ static Step encode(const Rows& rows, const RowScales& scales) {
    return {.codes = {rows.values[0].template quantized<DType::e4m3>(scales.inverses.x),
                      rows.values[1].template quantized<DType::e4m3>(scales.inverses.y)},
            .scales = scales.values};
  }

  // For the step that starts at `k`.
  __device__ void arrange(Fragments& fragments, const Step& step, uint32_t k) const {
    const auto word_of = [&](int run, int half) -> uint32_t& {
      return fragments[run / 2].words[run % 2 * 2 + half];
    };
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      for (int half = 0; half < 2; ++half) {
        const uint32_t* words = step.codes[half].words;
        word_of(run, half) = row_ % 2 == 0 ? words[run] : words[run ^ 2];
      }
    }
    // A given scale of 0 has an infinite inverse, which makes NaN of the zeros beyond K.
    if (params_.k - k >= Shape::kK) return;
#pragma unroll
    for (int run = 1; run < kRuns; ++run) {
      if (run * kRunStride >= params_.k - k) word_of(run, 0) = word_of(run, 1) = 0;
    }
  }

 private:
  __device__ static uint32_t quad_lane() { return ptx::lane_index() % kQuadLanes; }

  __device__ static float from_lane(float value, int distance) {
    return __shfl_xor_sync(ptx::kAllLanes, value, distance);
  }

  const Params& params_;
  const typename Producer::Buffers& stages_;
  uint32_t row_;  // the first of this thread's, in the tile
};

}  // namespace mirgemm::sm90
