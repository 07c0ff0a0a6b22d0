// The tiled mma.sync kernel with a fused epilogue: activation(x * w) * (x * up) + residual.
//
// A gated block runs the K loop twice, and keeps the activated gate in registers meanwhile. The
// results then pass through the memory of the stages, so that half a warp gets a whole row of the
// tile. That makes the residual's loads and y's stores whole lines, and a row's amax four shuffles.
#pragma once

#include "epilogue/activation.h"
#include "epilogue/store.cuh"
#include "portable/mainloop.cuh"
#include "quantize/reduce.cuh"

namespace mirgemm::portable {

template <typename C>
class FusedBlock {
  using Loop = Mainloop<C>;

  static constexpr int kRowLanes = C::kTileN / gpu::kPacketSize;
  static_assert(C::kTileN == kFusedGroup && Loop::kRun == 4);

 public:
  union Shared {
    typename Loop::Shared loop;
    // With rows 4 floats longer than the tile's, 8 lanes store their float4s to different banks.
    alignas(kVectorBytes) float results[C::kTileM][C::kTileN + 4];
  };

  __device__ FusedBlock(const Params& params, const OutputTile& tile, Shared& shared)
      : params_(params), shared_(shared), tile_(tile) {}

  __device__ void run() {
    Results results;
    multiply(params_.products[0], [&](int i, float value) { results[i] = value; });
    epilogue::activate_all(params_.fusion.activation, results);
    if constexpr (C::kKernel.is_gated()) {
      multiply(params_.products[1], [&](int i, float value) { results[i] *= value; });
    }
    stage(results);
#pragma unroll 1
    for (uint32_t row = threadIdx.x / kRowLanes; row < C::kTileM; row += C::kThreads / kRowLanes) {
      finish(row, threadIdx.x % kRowLanes * gpu::kPacketSize);
    }
  }

 private:
  using Results = float[Loop::kRows * Loop::kRun];
  using Values = float[gpu::kPacketSize];

  // Hands each of this thread's outputs to `take`, and leaves shared memory free.
  __device__ void multiply(const Product& product, auto take) {
    Loop loop(params_, product, tile_, shared_.loop);
    const typename Loop::Accumulators acc = loop.run();
#pragma unroll
    for (int index = 0; index < Loop::kRows; ++index) {
      float y[Loop::kRun];
      loop.finish_row(acc, index, y);
#pragma unroll
      for (int i = 0; i < Loop::kRun; ++i) take(index * Loop::kRun + i, y[i]);
    }
    __syncthreads();
  }

  __device__ void stage(const Results& results) {
#pragma unroll
    for (int index = 0; index < Loop::kRows; ++index) {
      const float* run = results + index * Loop::kRun;
      reinterpret_cast<float4&>(shared_.results[Loop::row(index)][Loop::first_col()]) = {
          run[0], run[1], run[2], run[3]};
    }
    __syncthreads();
  }

  // Lanes beyond y touch no global memory, but stay for the shuffles.
  __device__ void finish(uint32_t tile_row, uint32_t tile_col) const {
    const uint32_t row = tile_.row + tile_row;
    const uint32_t col = tile_.col + tile_col;
    const int count = row < tile_.row_end && col < params_.n ? params_.n - col : 0;
    Values values;
    reinterpret_cast<const Packet<DType::f32>&>(shared_.results[tile_row][tile_col]).decode(values);
    if (params_.fusion.residual.data != nullptr) add_residual(values, row, col, count);
    if (params_.y.dtype == DType::e4m3) {
      quantize_and_store(values, row, col, count);
    } else {
      epilogue::round_and_store(params_.y, params_.y_index(0, row, col), values, count);
    }
  }

  __device__ void add_residual(Values& values, uint32_t row, uint32_t col, int count) const {
    const Matrix& residual = params_.fusion.residual;
    Values terms;
    if (residual.dtype == DType::bf16) {
      Packet<DType::bf16>::load(residual, row, col, count).decode(terms);
    } else if (residual.dtype == DType::f16) {
      Packet<DType::f16>::load(residual, row, col, count).decode(terms);
    } else {
      Packet<DType::f32>::load(residual, row, col, count).decode(terms);
    }
#pragma unroll
    for (int i = 0; i < gpu::kPacketSize; ++i) values[i] += terms[i];
  }

  // By quantize's rule. N is a multiple of the group, which is a row of the tile.
  __device__ void quantize_and_store(const Values& values, uint32_t row, uint32_t col,
                                     int count) const {
    const auto packet = Packet<DType::f32>::encode(values);
    const float amax = gpu::lanes_max({packet.amax()}, kRowLanes);
    if (count == 0) return;
    const float scale = params_.fusion.rule.scale(amax);
    packet.template quantized<DType::e4m3>(1.0F / scale)
        .store(params_.y.data, params_.y_index(0, row, col), gpu::kPacketSize);
    if (col == tile_.col) params_.fusion.y_scale.at_block(row, col / kFusedGroup) = scale;
  }

  const Params& params_;
  Shared& shared_;
  const OutputTile tile_;
};

}  // namespace mirgemm::portable
