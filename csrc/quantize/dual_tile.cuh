// A square of values in the registers of one block, which quantizes it as it is and transposed.
//
// Each thread holds a fragment of 8 x 8 values. It can therefore pack eight neighbouring codes of
// either result by itself, and only codes, not floats, are turned through shared memory.
//
// Each thread also looks after one line of the tile: the first half of the block has the rows, and
// the second the columns. So a scale takes its two divisions once, and not in 16 threads.
//
// With both results, or in two passes, instructions set the pace and memory does not.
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

// On Hopper, bfloat16 takes so few registers to decode that one more block fits.
#if __CUDA_ARCH__ == 900
constexpr int kBf16DualBlocks = kDualBlocks + 1;
#else
constexpr int kBf16DualBlocks = kDualBlocks;
#endif

template <DType kX>
constexpr int kDualBlocksOf =
    kX == DType::bf16 ? kBf16DualBlocks : (kX == DType::f16 ? kDualBlocks : 2);

// A packet for each row.
template <DType kX>
using DualFragment = Packet<kX>[kPacketSize];

using Codes = Packet<DType::e4m3>;
using CodeFragment = DualFragment<DType::e4m3>;

// Which of the two results a step works for.
struct DualSides {
  bool as_is;
  bool transposed;
};

// Where a tile's codes go in one result. Those outside of `rows` x `bytes` are dropped.
struct CodeWindow {
  uint8_t* corner;
  int64_t pitch;
  int rows;
  int bytes;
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

  // For each of a fragment's columns, the largest magnitude that is not NaN, with any sign.
  template <DType kX>
  __device__ __forceinline__ static Packet<kX> largest_in_columns(
      const DualFragment<kX>& fragment) {
    Packet<kX> largest = fragment[0];
#pragma unroll
    for (int i = 1; i < kPacketSize; ++i) largest.grow_to(fragment[i]);
    return largest;
  }

  // The largest finite magnitude in this thread's line, or 0 if that is not among `sides`.
  template <DType kX>
  __device__ __forceinline__ float line_amax(const DualFragment<kX>& fragment, DualSides sides) {
    auto* const parts = reinterpret_cast<Parts<kX>*>(&scratch_);
    if (sides.as_is) parts[0].set(fragment_col(), fragment_row(), largest_in_rows(fragment));
    if (sides.transposed)
      parts[1].set(fragment_row(), fragment_col(), largest_in_columns(fragment));
    __syncthreads();
    const bool is_wanted = has_column() ? sides.transposed : sides.as_is;
    return is_wanted ? parts[has_column()].own_amax() : 0;
  }

  __device__ void set_line_scale(float scale) {
    reinterpret_cast<float*>(inverses_)[threadIdx.x] = 1.0F / scale;
    __syncthreads();
  }

  // Each value is decoded once for both results, a square of 16 at a time. `columns` gets a packet
  // for each of the fragment's columns.
  template <DType kX>
  __device__ __forceinline__ void encode(const DualFragment<kX>& fragment, DualSides sides,
                                         CodeFragment& rows, CodeFragment& columns) const {
#pragma unroll
    for (int top = 0; top < kPacketSize; top += kWordCodes) {
#pragma unroll
      for (int left = 0; left < kPacketSize; left += kWordCodes) {
        float square[kWordCodes][kPacketSize];
#pragma unroll
        for (int i = 0; i < kWordCodes; ++i) fragment[top + i].decode(square[i]);
        if (sides.as_is) {
          encode_lines(rows + top, left, inverses_[0][fragment_row()][top / kWordCodes],
                       [&](int line, int i) { return square[line][left + i]; });
        }
        if (sides.transposed) {
          encode_lines(columns + left, top, inverses_[1][fragment_col()][left / kWordCodes],
                       [&](int line, int i) { return square[i][left + line]; });
        }
      }
    }
  }

  // From a fragment's columns to this thread's fragment of the transposed tile.
  __device__ __forceinline__ void turn(CodeFragment& codes) {
    // Half a warp writes down a column of packets, and later reads along a row. With this swizzle,
    // each of those covers all banks once.
    const int packet = fragment_row() ^ fragment_col();
#pragma unroll
    for (int i = 0; i < kPacketSize; ++i) {
      scratch_.turned[fragment_col() * kPacketSize + i][packet] = codes[i];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kPacketSize; ++i) {
      codes[i] = scratch_.turned[fragment_row() * kPacketSize + i][packet];
    }
  }

  // The codes leave L2 first, as x may be read again.
  __device__ __forceinline__ static void store(const CodeFragment& codes,
                                               const CodeWindow& window) {
    const uint32_t row = fragment_row() * kPacketSize;
    const uint32_t byte = fragment_col() * kPacketSize;
    const int count = static_cast<int>(byte) < window.bytes ? window.rows - row : 0;
    uint8_t* address = window.corner + row * window.pitch + byte;
#pragma unroll
    for (int i = 0; i < kPacketSize; ++i, address += window.pitch) {
      if (i < count) __stcs(reinterpret_cast<uint2*>(address), ptx::bit_cast<uint2>(codes[i]));
    }
  }

 private:
  static constexpr int kWordCodes = Codes::kElementsPerWord;

  // The largest magnitudes that each of 16 fragments has in the tile's rows, or in its columns.
  template <DType kX>
  class Parts {
   public:
    __device__ void set(int part, int packet, const Packet<kX>& largest) {
      reinterpret_cast<Packet<kX>*>(words_[part])[packet] = largest;
    }

    // Threads whose lines share a word take turns with the parts.
    __device__ float own_amax() const {
      constexpr int kRun = 4;  // of parts, which skips half of the banks
      const int word = line() / kSharers;
      const int turn = line() % kSharers;
      uint32_t largest = 0;
#pragma unroll
      for (int i = 0; i < kDualFragments / kSharers; ++i) {
        const int part = (i / kRun * kSharers + turn) * kRun + i % kRun;
        largest = Packet<kX>::larger_magnitudes(largest, words_[part][word]);
      }
      if constexpr (kSharers == 1) {
        return __uint_as_float(largest);
      } else {
        largest =
            Packet<kX>::larger_magnitudes(largest, __shfl_xor_sync(ptx::kAllLanes, largest, 1));
        const float2 pair = ptx::unpack<kX>(largest);
        return fabsf(turn == 0 ? pair.x : pair.y);
      }
    }

   private:
    static constexpr int kSharers = Packet<kX>::kElementsPerWord;
    static constexpr int kPadding = kVectorBytes / sizeof(uint32_t);  // against bank conflicts

    alignas(kVectorBytes) uint32_t words_[kDualFragments][kDualSide / kSharers + kPadding];
  };

  // As largest_in_columns.
  template <DType kX>
  __device__ __forceinline__ static Packet<kX> largest_in_rows(const DualFragment<kX>& fragment) {
    Packet<kX> largest;
#pragma unroll
    for (int i = 0; i < kPacketSize / Packet<kX>::kElementsPerWord; ++i) {
      if constexpr (kX == DType::f32) {
        largest.words[i] = fragment[i].largest_word();
      } else {
        const uint32_t even = fragment[2 * i].largest_word();
        const uint32_t odd = fragment[2 * i + 1].largest_word();
        largest.words[i] = Packet<kX>::larger_magnitudes(__byte_perm(even, odd, 0x5410),
                                                         __byte_perm(even, odd, 0x7632));
      }
    }
    return largest;
  }

  // One word in each of four lines, from place `first` on.
  __device__ __forceinline__ static void encode_lines(Codes* lines, int first, float4 inverses,
                                                      auto value_at) {
    const float factors[]{inverses.x, inverses.y, inverses.z, inverses.w};
#pragma unroll
    for (int line = 0; line < kWordCodes; ++line) {
      float values[kWordCodes];
#pragma unroll
      for (int i = 0; i < kWordCodes; ++i) values[i] = value_at(line, i) * factors[line];
      lines[line].words[first / kWordCodes] =
          Packet<DType::e4m3, kWordCodes>::encode(values).words[0];
    }
  }

  // set_line_scale's barrier parts the two uses.
  union {
    Parts<DType::f32> parts[2];
    Codes turned[kDualSide][kDualFragments];
  } scratch_;
  float4 inverses_[2][kDualFragments][kPacketSize / kWordCodes];  // of rows' scales, and columns'
};

}  // namespace mirgemm::gpu
