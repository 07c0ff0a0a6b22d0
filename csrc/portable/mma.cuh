// The tiled mma.sync kernel: one block for each tile.
//
// Shared memory holds a pipeline of stages, each with 64 of K from x and w as they are stored and
// the block scales for them, and then the tile's epilogue scales. Every thread both loads and
// multiplies. One __syncthreads for each step publishes the next stage and frees the last.
#pragma once

#include "epilogue/scale_bias.h"
#include "epilogue/store.cuh"
#include "portable/layout.h"
#include "portable/shared_tile.cuh"
#include "portable/warp_tile.cuh"
#include "portable/work.cuh"

namespace mirgemm::portable {

template <typename C>
class MmaBlock {
  // Widening a weight to bf16 takes four times the work of fp16, so there no two warps share one.
  // Where both operands are split, a square share has the fewest values to split.
  static constexpr bool kWidensToBf16 = is_fp8(C::kWType) && C::kXType == DType::bf16;
  static constexpr int kWarpsDown = C::kBf16x3 ? 4 : kWidensToBf16 && !C::kScalesInLoop ? 1 : 2;
  static constexpr int kWarpsAcross = C::kWarps / kWarpsDown;
  static constexpr int kXBlocks = C::kTileM / kWarpsDown / 8;
  static constexpr int kRun = C::kTileN / kWarpsAcross / 8;
  static constexpr int kChunks = C::kTileK / kChunkK;
  static_assert(!C::kScalesInLoop || C::kThreads == C::kTileM + C::kTileN);

  using Accumulators = WarpTile<C::kXType, C::kWType, kRun, kXBlocks>;

  struct Scales {
    float x[C::kTileM];
    float w[C::kTileN];
  };

  using XTile = SharedTile<C::kXType, C::kTileM, C::kTileK, 1>;
  using WTile = SharedTile<C::kWType, C::kTileN, C::kTileK, kRun>;

  struct Tiles {
    XTile x;
    WTile w;
  };

  struct ScaledTiles : Tiles {
    Scales scales[kChunks];
  };

  using Stage = std::conditional_t<C::kScalesInLoop, ScaledTiles, Tiles>;

 public:
  struct Shared {
    Stage stages[C::kStages];
    Scales epilogue;
    float bias[C::kTileN];
  };

  __device__ MmaBlock(const Params& params, const OutputTile& tile, Shared& shared)
      : params_(params), shared_(shared), tile_(tile) {}

  __device__ void run() {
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
    store(acc);
  }

 private:
  // Each thread fetches the block scales of one row of x or of w. They wait in registers during a
  // step's multiplications, which hide their latency.
  struct PendingScales {
    gpu::RawScales<1> chunks[kChunks];
  };

  __device__ static bool fetches_for_x() { return threadIdx.x < C::kTileM; }

  __device__ const gpu::ScaleReader& own_reader() const {
    return fetches_for_x() ? params_.scales.x_loop : params_.scales.w_loop;
  }

  // Only a step's last chunk has scales, unless they change within a step.
  __device__ bool has_scales(int chunk) const {
    return C::kScalesInLoop && (chunk == kChunks - 1 || !params_.scales_hold_for_a_step);
  }

  __device__ PendingScales start_stage(uint32_t stage, uint32_t step) {
    PendingScales pending{};
    const uint32_t k = step * C::kTileK;
    if (k < params_.k) {
      x_loader_.load(shared_.stages[stage].x, k, is_fp8(C::kWType) || params_.x_is_aligned);
      w_loader_.load(shared_.stages[stage].w, k, params_.w_is_aligned);
      const uint32_t row =
          fetches_for_x() ? tile_.row + threadIdx.x : tile_.col + threadIdx.x - C::kTileM;
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        if (!has_scales(chunk)) continue;
        pending.chunks[chunk] =
            own_reader().fetch(tile_.expert, row, min(k + chunk * kChunkK, params_.k - 1));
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
      shared_.epilogue.x[i] = params_.scales.x_epilogue.at(tile_.expert, tile_.row + i);
    }
    for (uint32_t i = threadIdx.x; i < C::kTileN; i += C::kThreads) {
      shared_.epilogue.w[i] = params_.scales.w_epilogue.at(tile_.expert, tile_.col + i);
      shared_.bias[i] = params_.scales.bias.at(tile_.expert, tile_.col + i);
    }
  }

  __device__ void multiply(Accumulators& acc, Accumulators& partial, const Stage& stage) const {
    if constexpr (!C::kBf16x3) partial = {};
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const uint32_t k = chunk * kChunkK + ptx::lane_index() % 4 * gpu::kPacketSize;
      Packet<C::kXType> x[kXBlocks];
      Packet<C::kWType> w[kRun];
#pragma unroll
      for (int i = 0; i < kRun; ++i) w[i] = stage.w.packet(first_w_ + i, k);
#pragma unroll
      for (int j = 0; j < kXBlocks; ++j) {
        x[j] = stage.x.packet(first_x_ + j * 8 + ptx::lane_index() / 4, k);
      }
      if constexpr (C::kBf16x3) {
        partial.multiply_bf16x3(x, w);
        acc.promote_and_carry(partial);
      } else if constexpr (C::kScalesInLoop) {
        partial.multiply(x, w);
        if (has_scales(chunk)) promote(acc, partial, stage.scales[chunk]);
      } else {
        acc.multiply(x, w);
      }
    }
  }

  // The first of this thread's two output rows in block j of x.
  __device__ uint32_t output_row(int j) const {
    return first_x_ + j * 8 + ptx::lane_index() % 4 * 2;
  }

  __device__ void promote(Accumulators& acc, Accumulators& partial, const Scales& scales) const {
    float2 x[kXBlocks];
    float w[kRun];
#pragma unroll
    for (int j = 0; j < kXBlocks; ++j)
      x[j] = {scales.x[output_row(j)], scales.x[output_row(j) + 1]};
#pragma unroll
    for (int i = 0; i < kRun; ++i) w[i] = scales.w[first_w_ + i];
    acc.promote(partial, x, w);
  }

  __device__ void store(const Accumulators& acc) const {
    const uint32_t col = tile_.col + first_w_;
    if (col >= params_.n) return;
#pragma unroll
    for (int j = 0; j < kXBlocks; ++j) {
#pragma unroll
      for (int second = 0; second < 2; ++second) {
        const uint32_t row = output_row(j) + second;
        if (tile_.row + row >= tile_.row_end) return;
        float y[kRun];
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          const float value = second != 0 ? acc.acc[j][i].y : acc.acc[j][i].x;
          y[i] = epilogue::ScaleBias::apply(value, shared_.epilogue.w[first_w_ + i],
                                            shared_.epilogue.x[row], shared_.bias[first_w_ + i]);
        }
        epilogue::round_and_store(params_.y, params_.y_index(tile_.batch, tile_.row + row, col), y,
                                  params_.n - col);
      }
    }
  }

  const Params& params_;
  Shared& shared_;
  const OutputTile tile_;
  const TileLoader<XTile, C::kThreads> x_loader_{x_of(params_, tile_), tile_.row};
  const TileLoader<WTile, C::kThreads> w_loader_{w_of(params_, tile_), tile_.col};

  // Within the tile: this warp's first row of x, and this thread's first row of w.
  const uint32_t first_x_ = threadIdx.x / ptx::kWarpSize / kWarpsAcross * (kXBlocks * 8);
  const uint32_t first_w_ = threadIdx.x % (kWarpsAcross * ptx::kWarpSize) / 4 * kRun;
};

}  // namespace mirgemm::portable
