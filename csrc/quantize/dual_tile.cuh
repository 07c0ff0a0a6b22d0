// A square of values in the registers of one block, which quantizes it as it is and transposed.
//
// Each thread holds a fragment of 8 x 8 values. It can therefore pack eight neighbouring codes of
// either result by itself, and only codes, not floats, are turned through shared memory.
//
// Each thread also looks after one line of the tile: the first half of the block has the rows, and
// the second the columns. So a scale takes its two divisions once, and not in 16 threads.
#pragma once

#include "core/dual_quantization.h"
#include "cuda/packet.cuh"
#include "quantize/reduce.cuh"

namespace mirgemm::gpu {

inline constexpr int kDualSide = kStepRows;
inline constexpr int kDualFragments = kDualSide / kPacketSize;  // along each side
inline constexpr int kDualThreads = kDualFragments * kDualFragments;
static_assert(kDualThreads == 2 * kDualSide);

// On an SM, if a thread holds one 16-bit fragment. Later GPUs would spill a few registers with
// three.
#if __CUDA_ARCH__ >= 1000
inline constexpr int kDualBlocks = 2;
#else
inline constexpr int kDualBlocks = 3;
#endif

// A packet for each row.
template <DType kX>
using DualFragment = Packet<kX>[kPacketSize];

using Codes = Packet<DType::e4m3>;

// Where a tile's codes go in one result. Those outside of `rows` x `bytes` are dropped.
struct CodeWindow {
  uint8_t* corner;
  int64_t pitch;
  int rows;
  int bytes;

  // One packet in each of eight rows. They leave L2 first, as x may be read again.
  __device__ void store(int first_row, int packet, const DualFragment<DType::e4m3>& codes) const {
    const int count = packet * kPacketSize < bytes ? rows - first_row : 0;
    uint8_t* address = corner + first_row * pitch + packet * kPacketSize;
#pragma unroll
    for (int i = 0; i < kPacketSize; ++i, address += pitch) {
      if (i < count)
        __stcs(reinterpret_cast<uint2*>(address), {codes[i].words[0], codes[i].words[1]});
    }
  }
};

// Lives in shared memory. Its methods are for the whole block, which calls them in this order. A
// fragment's infinities must have become NaN.
class DualTile {
 public:
  // Of this thread's fragment.
  __device__ static int fragment_row() { return threadIdx.x / kDualFragments; }
  __device__ static int fragment_col() { return threadIdx.x % kDualFragments; }

  // Of this thread's line.
  __device__ static bool has_column() { return threadIdx.x >= kDualSide; }
  __device__ static int line() { return threadIdx.x % kDualSide; }

  // The largest finite magnitude in this thread's line.
  template <DType kX>
  __device__ __forceinline__ float line_amax(const DualFragment<kX>& fragment) {
    float of_rows[kPacketSize];
    Packet<kX> largest{};
#pragma unroll
    for (int i = 0; i < kPacketSize; ++i) {
      of_rows[i] = fragment[i].largest_magnitude();
      largest.grow_to(fragment[i]);
    }
    Lines of_cols;
    largest.decode(of_cols.values);
    const float of_row = lanes_max(of_rows, kDualFragments);
    if (fragment_col() < kPacketSize) row_amax_[fragment_row()].values[fragment_col()] = of_row;
    col_amax_[fragment_row()][fragment_col()] = of_cols;
    __syncthreads();

    if (!has_column()) return own(row_amax_);
    float amax = 0;
#pragma unroll
    for (auto& part : col_amax_) amax = fmaxf(amax, fabsf(own(part)));
    return amax;
  }

  __device__ void set_line_scale(float scale) {
    own(inverses_[has_column()]) = 1.0F / scale;
    __syncthreads();
  }

  template <DType kX>
  __device__ __forceinline__ void store(const DualFragment<kX>& fragment,
                                        const CodeWindow& window) const {
    const Lines inverses = inverses_[0][fragment_row()];
    DualFragment<DType::e4m3> codes;
#pragma unroll
    for (int i = 0; i < kPacketSize; ++i) {
      codes[i] = fragment[i].template scaled<DType::e4m3>(inverses.values[i]);
    }
    window.store(fragment_row() * kPacketSize, fragment_col(), codes);
  }

  template <DType kX>
  __device__ __forceinline__ void store_transposed(const DualFragment<kX>& fragment,
                                                   const CodeWindow& window) {
    const Lines inverses = inverses_[1][fragment_col()];
    float columns[kPacketSize][kPacketSize];
#pragma unroll
    for (int i = 0; i < kPacketSize; ++i) {
      float values[kPacketSize];
      fragment[i].decode(values);
#pragma unroll
      for (int j = 0; j < kPacketSize; ++j) columns[j][i] = values[j] * inverses.values[j];
    }
    // Half a warp writes down a column of packets, and later reads along a row. With this swizzle,
    // each of those covers all banks once.
    const int packet = fragment_row() ^ fragment_col();
#pragma unroll
    for (int j = 0; j < kPacketSize; ++j) {
      turned_[fragment_col() * kPacketSize + j][packet] = Codes::encode(columns[j]);
    }
    __syncthreads();
    DualFragment<DType::e4m3> codes;
#pragma unroll
    for (int i = 0; i < kPacketSize; ++i)
      codes[i] = turned_[fragment_row() * kPacketSize + i][packet];
    window.store(fragment_row() * kPacketSize, fragment_col(), codes);
  }

 private:
  // A value for each of a fragment's rows or columns.
  struct alignas(kVectorBytes) Lines {
    float values[kPacketSize];
  };
  using Side = Lines[kDualFragments];

  __device__ static float& own(Side& side) {
    return side[line() / kPacketSize].values[line() % kPacketSize];
  }

  Side row_amax_;
  Side col_amax_[kDualFragments];  // within each row of fragments, with any sign
  Side inverses_[2];               // of the rows' scales, and of the columns'
  Codes turned_[kDualSide][kDualFragments];
};

}  // namespace mirgemm::gpu
