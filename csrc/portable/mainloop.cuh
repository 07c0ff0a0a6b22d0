// The K loop of the tiled mma.sync kernels: one tile of x times one of w.
//
// Shared memory holds a pipeline of stages, each with 64 of K from x and w as they are stored and
// the block scales for them, and then the tile's epilogue scales. Every thread both loads and
// multiplies. One __syncthreads for each step publishes the next stage and frees the last.
#pragma once

#include "epilogue/scale_bias.h"
#include "portable/layout.h"
#include "portable/shared_tile.cuh"
#include "portable/warp_tile.cuh"
#include "portable/work.cuh"

namespace mirgemm::portable {

template <typename C>
class Mainloop {
  // Widening a weight to bf16 takes four times the work of fp16, so there no two warps share one.
  // Where both operands are split, a square share has the fewest values to split.
  static constexpr bool kWidensToBf16 = is_fp8(C::kWType) && C::kXType == DType::bf16;
  static constexpr int kWarpsDown = C::kBf16x3 ? 4 : kWidensToBf16 && !C::kScalesInLoop ? 1 : 2;
  static constexpr int kWarpsAcross = C::kWarps / kWarpsDown;

 public:
  // A thread ends up with kRun neighbouring outputs in each of kRows rows.
  static constexpr int kRows = C::kTileM / kWarpsDown / 4;
  static constexpr int kRun = C::kTileN / kWarpsAcross / 8;

 private:
  static constexpr int kXBlocks = kRows / 2;
  static constexpr int kChunks = C::kTileK / kChunkK;
  static_assert(!C::kScalesInLoop || C::kThreads == C::kTileM + C::kTileN);

  struct Scales {
    float x[C::kTileM];
    float w[C::kTileN];
  };

  using XTile = SharedTile<C::kXType, C::kTileM, C::kTileK, 1, C::kUsesFp8Mma>;
  using WTile = SharedTile<C::kWType, C::kTileN, C::kTileK, kRun, C::kUsesFp8Mma>;

  struct Tiles {
    XTile x;
    WTile w;
  };

  struct ScaledTiles : Tiles {
    Scales scales[kChunks];
  };

  using Stage = std::conditional_t<C::kScalesInLoop, ScaledTiles, Tiles>;

 public:
  using Accumulators = WarpTile<C::kXType, C::kWType, kRun, kXBlocks>;

  struct Shared {
    Stage stages[C::kStages];
    Scales epilogue;
    float bias[C::kTileN];
  };

  __device__ Mainloop(const Params& params, const Product& product, const OutputTile& tile,
                      Shared& shared)
      : params_(params), product_(product), shared_(shared), tile_(tile) {}

  // Within the tile: this thread's rows of y, which rise with the index, and its first column.
  __device__ static uint32_t row(int index) {
    return first_x() + index / 2 * 8 + ptx::lane_index() % 4 * 2 + index % 2;
  }
  __device__ static uint32_t first_col() { return first_w() + ptx::lane_index() / 4 * kRun; }

  __device__ Accumulators run() {
    const uint32_t steps = ceil_div(params_.k, C::kTileK);
    for (uint32_t step = 0; step < C::kStages - 1; ++step) {
      finish_stage(step, start_stage(step, step));
    }
    load_epilogue_scales();

    Accumulators acc;
    Accumulators partial;
    uint32_t stage = 0;
    uint32_t free_stage = C::kStages - 1;
    for (uint32_t step = 0; step < steps; ++step) {
      ptx::cp_async_wait<C::kStages - 2>();
      __syncthreads();
      const PendingScales pending = start_stage(free_stage, step + C::kStages - 1);
      multiply(acc, partial, shared_.stages[stage]);
      finish_stage(free_stage, pending);
      free_stage = stage;
      stage = stage + 1 == C::kStages ? 0 : stage + 1;
    }
    return acc;
  }

  // One of this thread's rows, with the remaining scales and the bias.
  __device__ void finish_row(const Accumulators& acc, int index, float (&y)[kRun]) const {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const float2& pair = acc.acc[index / 2][i];
      y[i] = epilogue::ScaleBias::apply(
          index % 2 != 0 ? pair.y : pair.x, shared_.epilogue.w[first_col() + i],
          shared_.epilogue.x[row(index)], shared_.bias[first_col() + i]);
    }
  }

 private:
  using XPackets = Packet<C::kXType>[kXBlocks];
  using WPackets = Packet<C::kWType>[kRun];

  // Each thread fetches the block scales of one row of x or of w. They wait in registers during a
  // step's multiplications, which hide their latency.
  struct PendingScales {
    gpu::RawScales<1> chunks[kChunks];
  };

  // This warp's first rows, within the tile.
  __device__ static uint32_t first_w() {
    return threadIdx.x / ptx::kWarpSize % kWarpsAcross * (kRun * 8);
  }
  __device__ static uint32_t first_x() {
    return threadIdx.x / ptx::kWarpSize / kWarpsAcross * (kXBlocks * 8);
  }

  __device__ static bool fetches_for_x() { return threadIdx.x < C::kTileM; }

  __device__ const gpu::ScaleReader& own_reader() const {
    return fetches_for_x() ? product_.scales.x_loop : product_.scales.w_loop;
  }

  // Only a step's last chunk has scales, unless they change within a step.
  __device__ bool has_scales(int chunk) const {
    return C::kScalesInLoop && (chunk == kChunks - 1 || !product_.scales_hold_for_a_step);
  }

  __device__ PendingScales start_stage(uint32_t stage, uint32_t step) {
    PendingScales pending{};
    const uint32_t k = step * C::kTileK;
    if (k < params_.k) {
      x_loader_.load(shared_.stages[stage].x, k, is_fp8(C::kWType) || params_.x_is_aligned);
      w_loader_.load(shared_.stages[stage].w, k, product_.w_is_aligned);
      const uint32_t own_row =
          fetches_for_x() ? tile_.row + threadIdx.x : tile_.col + threadIdx.x - C::kTileM;
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        if (!has_scales(chunk)) continue;
        pending.chunks[chunk] =
            own_reader().fetch(tile_.expert, own_row, min(k + chunk * kChunkK, params_.k - 1));
      }
    }
    ptx::cp_async_commit();
    return pending;
  }

  __device__ void finish_stage(uint32_t stage, const PendingScales& pending) {
    if constexpr (C::kScalesInLoop) {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        Scales& scales = shared_.stages[stage].scales[chunk];
        float& scale = fetches_for_x() ? scales.x[threadIdx.x] : scales.w[threadIdx.x - C::kTileM];
        if (has_scales(chunk)) scale = own_reader().decode(pending.chunks[chunk]);
      }
    }
  }

  __device__ void load_epilogue_scales() {
    for (uint32_t i = threadIdx.x; i < C::kTileM; i += C::kThreads) {
      shared_.epilogue.x[i] = product_.scales.x_epilogue.at(tile_.expert, tile_.row + i);
    }
    for (uint32_t i = threadIdx.x; i < C::kTileN; i += C::kThreads) {
      shared_.epilogue.w[i] = product_.scales.w_epilogue.at(tile_.expert, tile_.col + i);
      shared_.bias[i] = product_.scales.bias.at(tile_.expert, tile_.col + i);
    }
  }

  // A chunk's operands. They agree on which 8 of its 32 values of K a thread gets.
  __device__ static void read(XPackets& x, WPackets& w, const Stage& stage, uint32_t k) {
    const uint32_t lane = ptx::lane_index();
    if constexpr (C::kUsesFp8Mma) {
      const uint32_t odd_matrix = lane / 8 % 2;
      const uint32_t late_matrix = lane / 16;
      const uint32_t w_row = first_w() + lane % 8 * kRun + odd_matrix;
      uint32_t fours[4];
#pragma unroll
      for (int i = 0; i < kRun; i += 2) {
        stage.w.load_matrices(fours, w_row + i, k + late_matrix * kVectorBytes);
        w[i] = {fours[0], fours[2]};
        w[i + 1] = {fours[1], fours[3]};
      }
#pragma unroll
      for (int j = 0; j < kXBlocks; j += 2) {
        stage.x.load_matrices(fours, first_x() + (j + late_matrix) * 8 + lane % 8,
                              k + odd_matrix * kVectorBytes);
        x[j] = {fours[0], fours[1]};
        x[j + 1] = {fours[2], fours[3]};
      }
    } else {
      k += lane % 4 * gpu::kPacketSize;
#pragma unroll
      for (int i = 0; i < kRun; ++i) w[i] = stage.w.packet(first_col() + i, k);
#pragma unroll
      for (int j = 0; j < kXBlocks; ++j) x[j] = stage.x.packet(first_x() + j * 8 + lane / 4, k);
    }
  }

  __device__ void multiply(Accumulators& acc, Accumulators& partial, const Stage& stage) const {
    if constexpr (!C::kBf16x3) partial = {};
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      XPackets x;
      WPackets w;
      read(x, w, stage, chunk * kChunkK);
      if constexpr (C::kBf16x3) {
        partial.multiply_bf16x3(x, w);
        acc.promote_and_carry(partial);
      } else if constexpr (C::kScalesInLoop) {
        if constexpr (C::kUsesFp8Mma) {
          partial.multiply_fp8(x, w);
        } else {
          partial.multiply(x, w);
        }
        if (has_scales(chunk)) promote(acc, partial, stage.scales[chunk]);
      } else {
        static_assert(!C::kUsesFp8Mma, "its sums need promotion");
        acc.multiply(x, w);
      }
    }
  }

  __device__ void promote(Accumulators& acc, Accumulators& partial, const Scales& scales) const {
    float2 x[kXBlocks];
    float w[kRun];
#pragma unroll
    for (int j = 0; j < kXBlocks; ++j) x[j] = {scales.x[row(2 * j)], scales.x[row(2 * j + 1)]};
#pragma unroll
    for (int i = 0; i < kRun; ++i) w[i] = scales.w[first_col() + i];
    acc.promote(partial, x, w);
  }

  const Params& params_;
  const Product& product_;
  Shared& shared_;
  const OutputTile tile_;
  const TileLoader<XTile, C::kThreads> x_loader_{x_of(params_, tile_), tile_.row};
  const TileLoader<WTile, C::kThreads> w_loader_{w_of(product_, tile_), tile_.col};
};

}  // namespace mirgemm::portable
