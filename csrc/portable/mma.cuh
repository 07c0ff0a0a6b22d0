// The tiled mma.sync kernel: one block for each tile, whose threads store their own accumulators.
#pragma once

#include "epilogue/store.cuh"
#include "portable/mainloop.cuh"

namespace mirgemm::portable {

template <typename C>
class MmaBlock {
  using Loop = Mainloop<C>;

 public:
  using Shared = typename Loop::Shared;

  __device__ MmaBlock(const Params& params, const OutputTile& tile, Shared& shared)
      : params_(params), tile_(tile), loop_(params, params.product(), tile, shared) {}

  __device__ void run() {
    const typename Loop::Accumulators acc = loop_.run();
    const uint32_t col = tile_.col + Loop::first_col();
    if (col >= params_.n) return;
#pragma unroll
    for (int index = 0; index < Loop::kRows; ++index) {
      const uint32_t row = tile_.row + Loop::row(index);
      if (row >= tile_.row_end) return;
      float y[Loop::kRun];
      loop_.finish_row(acc, index, y);
      epilogue::round_and_store(params_.y, params_.y_index(tile_.batch, row, col), y,
                                params_.n - col);
    }
  }

 private:
  const Params& params_;
  const OutputTile tile_;
  Loop loop_;
};

}  // namespace mirgemm::portable
