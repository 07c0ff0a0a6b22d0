// Writes the zeros of the rows that have no expert. Under expert parallelism they are most of y,
// and take as long as the product. So the scheduler warp writes its block's share a piece at a
// time, whenever it would otherwise wait.
//
// At full speed the zeros would hold up the product's loads until they were done, and memory would
// then be half idle. So they leave it some room while the block has tiles.
#pragma once

#include "cuda/routing.cuh"
#include "sm90/part.cuh"

namespace mirgemm::sm90 {

class UnroutedRows {
 public:
  __device__ UnroutedRows(const Params& params, uint32_t routed_rows) {
    const Output y{.data = params.weights[0].y.data, .dtype = params.epilogue.y_type};
    const int64_t piece = kPieceBytes / bytes_of(y.dtype);
    const int64_t begin = int64_t{routed_rows} * params.n();
    const int64_t end = int64_t{params.m} * params.n();
    const int64_t inner_begin = min((begin + piece - 1) & -piece, end);
    const int64_t inner_end = max(end & -piece, inner_begin);
    const int64_t thread = blockIdx.x * ptx::kWarpSize + ptx::lane_index();
    gpu::clear(y, begin, inner_begin, thread, gridDim.x * ptx::kWarpSize);
    gpu::clear(y, inner_end, end, thread, gridDim.x * ptx::kWarpSize);

    auto* const bytes = static_cast<uint8_t*>(y.data);
    next_ = bytes + inner_begin * bytes_of(y.dtype) + blockIdx.x * kPieceBytes;
    end_ = bytes + inner_end * bytes_of(y.dtype);
  }

  __device__ bool are_left() const { return next_ < end_; }

  // Streaming stores, so that the zeros do not push the weights out of L2.
  __device__ void clear_piece() {
    uint4* const own = reinterpret_cast<uint4*>(next_) + ptx::lane_index();
#pragma unroll
    for (int i = 0; i < kPieceBytes / kVectorBytes; i += ptx::kWarpSize) __stcs(own + i, uint4{});
    next_ += gridDim.x * kPieceBytes;
  }

  __device__ void clear_until(uint64_t* barrier, uint32_t parity) {
    while (are_left() && !ptx::uniform(cuda::ptx::mbarrier_test_wait_parity(barrier, parity))) {
      const auto start = static_cast<uint32_t>(clock());
      clear_piece();
      while (static_cast<uint32_t>(clock()) - start < kPieceCycles) __nanosleep(20);
    }
  }

 private:
  static constexpr uint32_t kPieceBytes = 4096;
  static constexpr uint32_t kPieceCycles = 400;  // about 2.3 TB/s from all SMs

  uint8_t* next_;
  uint8_t* end_;
};

}  // namespace mirgemm::sm90
