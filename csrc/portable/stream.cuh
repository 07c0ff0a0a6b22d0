// The streaming kernel, for few rows of x, where reading the weights is all that costs time.
//
// A block owns 32 rows of w and 16 of x, and its warps take 128 of K each in turn. Operands go from
// global memory straight to registers, so a warp has a whole step in flight and meets no barrier.
// Shared memory holds one tile of partial accumulators for each warp; after the one __syncthreads
// they are added in a fixed order.
#pragma once

#include "epilogue/scale_bias.h"
#include "portable/layout.h"
#include "portable/warp_tile.cuh"
#include "portable/work.cuh"
#include "ptx/load.cuh"

namespace mirgemm::portable {

template <typename C>
class StreamBlock {
  static constexpr int kRun = C::kTileN / 8;
  static constexpr int kXBlocks = C::kTileM / 8;
  static constexpr int kPitch = stream_pitch(C::kKernel);

  // A thread reads 16 values of a row at once, and its group of four 64.
  static constexpr int kThreadK = kVectorBytes;
  static constexpr int kGroupK = 4 * kThreadK;
  static constexpr int kLoads = C::kTileK / kGroupK;
  static constexpr int kOutputsPerThread = C::kTileM * C::kTileN / C::kThreads;

  using Accumulators = WarpTile<C::kXType, C::kWType, kRun, kXBlocks>;

 public:
  using Shared = float[C::kWarps][C::kTileM][kPitch];

  __device__ StreamBlock(const Params& params, const OutputTile& tile, Shared& shared)
      : params_(params),
        shared_(shared),
        w_(w_of(params.product(), tile)),
        expert_(tile.expert),
        row_(tile.row),
        row_end_(tile.row_end),
        col_(tile.col) {}

  __device__ void run() const {
    // Fetched now, so that the end of the block does not wait for memory once more.
    const gpu::Scales& scales = params_.product().scales;
    const EpilogueScales raw{
        .x = scales.x_epilogue.fetch<kOutputsPerThread>(expert_, row_ + warp_, 0, C::kWarps),
        .w = scales.w_epilogue.fetch(expert_, col_ + ptx::lane_index()),
        .bias = scales.bias.fetch(expert_, col_ + ptx::lane_index())};

    Accumulators acc;
    uint32_t k = warp_ * C::kTileK;
#pragma unroll 1
    for (; k + C::kTileK <= params_.k; k += C::kWarps * C::kTileK) step<true>(acc, k);
    if (k < params_.k) step<false>(acc, k);

#pragma unroll
    for (int j = 0; j < kXBlocks; ++j) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        shared_[warp_][j * 8 + member_ * 2][group_ * kRun + i] = acc.acc[j][i].x;
        shared_[warp_][j * 8 + member_ * 2 + 1][group_ * kRun + i] = acc.acc[j][i].y;
      }
    }
    finish(raw);
  }

 private:
  struct EpilogueScales {
    gpu::RawScales<kOutputsPerThread> x;
    gpu::RawScales<1> w;
    gpu::RawScales<1> bias;
  };

  // Rows beyond an operand repeat its last one.
  __device__ uint32_t x_row(uint32_t row) const { return min(row_ + row, row_end_ - 1); }
  __device__ uint32_t w_row(uint32_t row) const { return min(col_ + row, params_.n - 1); }

  template <bool kFullStep, bool kReadOnce, DType kType>
  __device__ static void load(Packet<kType>& first, Packet<kType>& second, const Matrix& matrix,
                              uint32_t row, uint32_t k) {
    const auto* source =
        static_cast<const uint8_t*>(matrix.data) + (row * matrix.row_stride + k) * bytes_of(kType);
    if constexpr (!kFullStep) {
      const int left = matrix.cols - k;
      first = Packet<kType>::load(matrix, row, k, left);
      second = Packet<kType>::load(matrix, row, k + gpu::kPacketSize, left - gpu::kPacketSize);
    } else if constexpr (is_fp8(kType)) {
      const uint4 both =
          kReadOnce ? ptx::load_streaming(source) : *reinterpret_cast<const uint4*>(source);
      first = {both.x, both.y};
      second = {both.z, both.w};
    } else {
      first = reinterpret_cast<const Packet<kType>*>(source)[0];
      second = reinterpret_cast<const Packet<kType>*>(source)[1];
    }
  }

  template <bool kFullStep>
  __device__ void step(Accumulators& acc, uint32_t first_k) const {
    Packet<C::kWType> w[2 * kLoads][kRun];
    Packet<C::kXType> x[2 * kLoads][kXBlocks];
    const uint32_t k = first_k + member_ * kThreadK;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
#pragma unroll
      for (int part = 0; part < kLoads; ++part) {
        load<kFullStep, true>(w[2 * part][i], w[2 * part + 1][i], w_, w_row(group_ * kRun + i),
                              k + part * kGroupK);
      }
    }
#pragma unroll
    for (int part = 0; part < kLoads; ++part) {
#pragma unroll
      for (int j = 0; j < kXBlocks; ++j) {
        load<kFullStep, false>(x[2 * part][j], x[2 * part + 1][j], params_.x.values,
                               x_row(j * 8 + group_), k + part * kGroupK);
      }
    }

    // Each lane fetches the scale of one row of each operand, and shuffles hand them out.
    const gpu::Scales& scales = params_.product().scales;
    const auto x_raw = scales.x_loop.fetch(expert_, row_ + ptx::lane_index() % C::kTileM, first_k);
    const auto w_raw = scales.w_loop.fetch(expert_, col_ + ptx::lane_index(), first_k);
    Accumulators partial;
#pragma unroll
    for (int i = 0; i < 2 * kLoads; ++i) partial.multiply(x[i], w[i]);
    promote(acc, partial, scales.x_loop.decode(x_raw), scales.w_loop.decode(w_raw));
  }

  __device__ void promote(Accumulators& acc, Accumulators& partial, float x_scale,
                          float w_scale) const {
    static_assert(C::kTileN == ptx::kWarpSize);
    float2 x[kXBlocks];
    float w[kRun];
#pragma unroll
    for (int j = 0; j < kXBlocks; ++j) {
      x[j] = {__shfl_sync(ptx::kAllLanes, x_scale, j * 8 + member_ * 2),
              __shfl_sync(ptx::kAllLanes, x_scale, j * 8 + member_ * 2 + 1)};
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) w[i] = __shfl_sync(ptx::kAllLanes, w_scale, group_ * kRun + i);
    acc.promote(partial, x, w);
  }

  // A warp writes one row of the tile at a time.
  __device__ void finish(const EpilogueScales& raw) const {
    float x_scales[kOutputsPerThread];
    params_.product().scales.x_epilogue.decode(raw.x, x_scales);
    const float w_scale = params_.product().scales.w_epilogue.decode(raw.w);
    const float bias = params_.product().scales.bias.decode(raw.bias);
    const uint32_t col = ptx::lane_index();
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kOutputsPerThread; ++i) {
      const uint32_t row = warp_ + i * C::kWarps;
      if (row_ + row >= row_end_ || col_ + col >= params_.n) return;
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < C::kWarps; ++warp) sum += shared_[warp][row][col];
      const float y = epilogue::ScaleBias::apply(sum, w_scale, x_scales[i], bias);
      store_float(params_.y.data, params_.y.dtype, int64_t{row_ + row} * params_.n + col_ + col, y);
    }
  }

  const Params& params_;
  Shared& shared_;
  const Matrix w_;
  const uint32_t expert_;
  const uint32_t row_;
  const uint32_t row_end_;
  const uint32_t col_;
  const uint32_t warp_ = threadIdx.x / ptx::kWarpSize;
  const uint32_t group_ = ptx::lane_index() / 4;
  const uint32_t member_ = ptx::lane_index() % 4;
};

}  // namespace mirgemm::portable
