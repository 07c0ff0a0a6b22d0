// The kernel of last resort: any types, strides and block sizes, in float32 without tensor cores.
//
// One block for each tile. Shared memory holds one step of x and w, already multiplied by the
// scales that vary along K and stored K-major. One __syncthreads ends the loading of a step, and
// another its use.
#include "cuda/packet.cuh"
#include "portable/config.cuh"
#include "portable/layout.h"
#include "portable/unit.cuh"
#include "portable/work.cuh"

namespace mirgemm::portable {
namespace {

// Each thread computes a square of this many outputs a side.
constexpr int kSquare = 4;

template <int kRows, int kDepth>
struct alignas(kVectorBytes) FloatTile {
  float values[kDepth]
              [kRows + kSquare];  // padded, so that the transposing stores spread over banks

  __device__ void load(const Matrix& matrix, const gpu::ScaleReader& scale, uint32_t expert,
                       uint32_t first_row, uint32_t first_k) {
    const uint32_t k = first_k + threadIdx.x % kDepth;
    for (uint32_t i = threadIdx.x / kDepth; i < kRows; i += blockDim.x / kDepth) {
      const uint32_t row = first_row + i;
      const bool inside = row < matrix.rows && k < matrix.cols;
      values[k - first_k][i] = inside ? matrix.at(row, k) * scale.at(expert, row, k) : 0.0F;
    }
  }
};

template <typename C>
__global__ void __launch_bounds__(C::kThreads) fma_gemm(const __grid_constant__ Params params) {
  static_assert(C::kThreads * kSquare * kSquare == C::kTileM * C::kTileN);
  __shared__ FloatTile<C::kTileM, C::kTileK> x;
  __shared__ FloatTile<C::kTileN, C::kTileK> w;
  static_assert(sizeof(x) + sizeof(w) == fma_shared_bytes(C::kKernel));
  const WorkTile tile = start_block<C>(params);
  if (tile.row_end == 0) return;
  const uint32_t top = threadIdx.x / (C::kTileN / kSquare) * kSquare;
  const uint32_t left = threadIdx.x % (C::kTileN / kSquare) * kSquare;

  float acc[kSquare][kSquare]{};
  for (uint32_t first_k = 0; first_k < params.k; first_k += C::kTileK) {
    x.load(x_of(params, tile), params.scales.x_loop, tile.expert, tile.row, first_k);
    w.load(w_of(params, tile), params.scales.w_loop, tile.expert, tile.col, first_k);
    __syncthreads();
    // Summing each step apart keeps long sums of like-signed terms accurate.
    float partials[kSquare][kSquare]{};
#pragma unroll
    for (int k = 0; k < C::kTileK; ++k) {
#pragma unroll
      for (int i = 0; i < kSquare * kSquare; ++i) {
        partials[i / kSquare][i % kSquare] +=
            x.values[k][top + i / kSquare] * w.values[k][left + i % kSquare];
      }
    }
#pragma unroll
    for (int i = 0; i < kSquare * kSquare; ++i) {
      acc[i / kSquare][i % kSquare] += partials[i / kSquare][i % kSquare];
    }
    __syncthreads();
  }

  const uint32_t col = tile.col + left;
  float w_scales[kSquare];
  float bias[kSquare];
  params.scales.w_epilogue.decode(params.scales.w_epilogue.fetch<kSquare>(tile.expert, col, 0, 1),
                                  w_scales);
  params.scales.bias.decode(params.scales.bias.fetch<kSquare>(tile.expert, col, 0, 1), bias);
#pragma unroll
  for (int i = 0; i < kSquare; ++i) {
    const uint32_t row = tile.row + top + i;
    if (row >= tile.row_end || col >= params.n) return;
    const float x_scale = params.scales.x_epilogue.at(tile.expert, row);
    float y[kSquare];
#pragma unroll
    for (int j = 0; j < kSquare; ++j) y[j] = fmaf(acc[i][j] * w_scales[j], x_scale, bias[j]);
    gpu::store_floats(params.y, params.y_index(tile.batch, row, col), y, params.n - col);
  }
}

}  // namespace

template <int kId>
  requires(kKernels[kId].family == Family::portable_fma)
struct Launcher<kId> {
  static void run(const Params& params, const Plan& plan, const Runtime& runtime) {
    gpu::launch<fma_gemm<Config<kId>>>({.blocks = plan.blocks, .threads = Config<kId>::kThreads},
                                       runtime, params);
  }

  static int blocks_per_sm() {
    return gpu::occupancy<fma_gemm<Config<kId>>>(Config<kId>::kThreads, 0);
  }
};

template struct Unit<Family::portable_fma, Scaling::k_loop>;

}  // namespace mirgemm::portable
