// How the aligner warps share out a tile of w, in pieces of one type.
#pragma once

#include "sm90/block.cuh"

namespace mirgemm::sm90::unaligned {

inline constexpr int kThreads = kAlignerWarps * ptx::kWarpSize;

__device__ inline uint32_t misalignment(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kVectorBytes;
}

// Neighbouring lanes cover a row's K step, and all threads several rows in each pass. A warp's rows
// are a multiple of four apart.
template <typename C, typename Piece>
struct RowLanes {
  static constexpr int kLanes = C::kWRowBytes / sizeof(Piece);
  static constexpr int kRowsAtOnce = kThreads / kLanes;
  static constexpr int kPasses = C::kTileN / kRowsAtOnce;
  static_assert(C::kTileN % kRowsAtOnce == 0);

  __device__ explicit RowLanes(uint32_t thread)
      : first_row(thread % ptx::kWarpSize / kLanes * kAlignerWarps + thread / ptx::kWarpSize),
        byte(thread % kLanes * sizeof(Piece)) {}

  // That a thread whose first row of w is `top` would need for all the rest.
  __device__ static uint32_t passes(uint32_t top, uint32_t rows) {
    return ceil_div(rows - min(top, rows), kRowsAtOnce);
  }

  // Of this thread's piece, or of the one `ahead` further on.
  __device__ Piece* place(SharedMemory<C>& shared, uint32_t slot, int pass, int ahead = 0) const {
    const int rows = pass * kRowsAtOnce;
    const uint32_t offset =
        swizzled_offset<C::kWRowBytes>(first_row + rows % kAtomRows, byte + ahead * sizeof(Piece));
    return reinterpret_cast<Piece*>(shared.stages[slot].w + offset +
                                    rows / kAtomRows * kAtomRows * C::kWRowBytes);
  }

  uint32_t first_row;  // in a tile
  uint32_t byte;       // in a row's K step
};

}  // namespace mirgemm::sm90::unaligned
