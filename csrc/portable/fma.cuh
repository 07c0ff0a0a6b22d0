// The kernel of last resort: any types, strides and block sizes, in float32 without tensor cores.
//
// One block for each tile. Shared memory holds one step of x and w, already multiplied by the
// scales that vary along K and stored K-major. One __syncthreads ends the loading of a step, and
// another its use.
#pragma once

#include "epilogue/scale_bias.h"
#include "epilogue/store.cuh"
#include "portable/layout.h"
#include "portable/work.cuh"

namespace mirgemm::portable {

template <typename C>
class FmaBlock {
  // Each thread computes a square of this many outputs a side.
  static constexpr int kSquare = 4;
  static_assert(C::kThreads * kSquare * kSquare == C::kTileM * C::kTileN);

  using Square = float[kSquare][kSquare];

  template <int kRows>
  struct alignas(kVectorBytes) FloatTile {
    // Rows are padded, so that the transposing stores spread over the banks.
    float values[C::kTileK][kRows + kSquare];

    __device__ void load(const Matrix& matrix, const gpu::ScaleReader& scale, uint32_t expert,
                         uint32_t first_row, uint32_t first_k) {
      const uint32_t k = first_k + threadIdx.x % C::kTileK;
      for (uint32_t i = threadIdx.x / C::kTileK; i < kRows; i += blockDim.x / C::kTileK) {
        const uint32_t row = first_row + i;
        const bool inside = row < matrix.rows && k < matrix.cols;
        values[k - first_k][i] = inside ? matrix.at(row, k) * scale.at(expert, row, k) : 0.0F;
      }
    }
  };

 public:
  struct Shared {
    FloatTile<C::kTileM> x;
    FloatTile<C::kTileN> w;
  };

  __device__ FmaBlock(const Params& params, const OutputTile& tile, Shared& shared)
      : params_(params), tile_(tile), shared_(shared) {}

  __device__ void run() const {
    const gpu::Scales& scales = params_.product().scales;
    Square acc{};
    for (uint32_t k = 0; k < params_.k; k += C::kTileK) {
      shared_.x.load(x_of(params_, tile_), scales.x_loop, tile_.expert, tile_.row, k);
      shared_.w.load(w_of(params_.product(), tile_), scales.w_loop, tile_.expert, tile_.col, k);
      __syncthreads();
      add_step(acc);
      __syncthreads();
    }
    store(acc);
  }

 private:
  // Summing each step apart keeps long sums of like-signed terms accurate.
  __device__ void add_step(Square& acc) const {
    Square partials{};
#pragma unroll
    for (int k = 0; k < C::kTileK; ++k) {
#pragma unroll
      for (int i = 0; i < kSquare * kSquare; ++i) {
        partials[i / kSquare][i % kSquare] +=
            shared_.x.values[k][top_ + i / kSquare] * shared_.w.values[k][left_ + i % kSquare];
      }
    }
#pragma unroll
    for (int i = 0; i < kSquare * kSquare; ++i) {
      acc[i / kSquare][i % kSquare] += partials[i / kSquare][i % kSquare];
    }
  }

  __device__ void store(const Square& acc) const {
    const gpu::Scales& scales = params_.product().scales;
    const uint32_t col = tile_.col + left_;
    float w_scales[kSquare];
    float bias[kSquare];
    scales.w_epilogue.decode(scales.w_epilogue.fetch<kSquare>(tile_.expert, col, 0, 1), w_scales);
    scales.bias.decode(scales.bias.fetch<kSquare>(tile_.expert, col, 0, 1), bias);
#pragma unroll
    for (int i = 0; i < kSquare; ++i) {
      const uint32_t row = tile_.row + top_ + i;
      if (row >= tile_.row_end || col >= params_.n) return;
      const float x_scale = scales.x_epilogue.at(tile_.expert, row);
      float y[kSquare];
#pragma unroll
      for (int j = 0; j < kSquare; ++j) {
        y[j] = epilogue::ScaleBias::apply(acc[i][j], w_scales[j], x_scale, bias[j]);
      }
      epilogue::round_and_store(params_.y, params_.y_index(tile_.batch, row, col), y,
                                params_.n - col);
    }
  }

  const Params& params_;
  const OutputTile tile_;
  Shared& shared_;

  // Of this thread's square, within the tile.
  const uint32_t top_ = threadIdx.x / (C::kTileN / kSquare) * kSquare;
  const uint32_t left_ = threadIdx.x % (C::kTileN / kSquare) * kSquare;
};

}  // namespace mirgemm::portable
