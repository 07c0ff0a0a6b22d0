// How the unaligned producer's helper warps share out a tile of w, in pieces of one type.
#pragma once

#include "sm90/part.cuh"

namespace mirgemm::sm90 {

__device__ inline uint32_t misalignment(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kVectorBytes;
}

// Neighbouring lanes cover a row's K step, and all threads several rows in each pass. A warp's rows
// are a multiple of four apart.
template <typename Producer, typename Piece>
struct RowLanes {
  using Shape = typename Producer::Shape;

  static constexpr int kRowBytes = Producer::kWRowBytes;
  static constexpr int kLanes = kRowBytes / sizeof(Piece);
  static constexpr int kRowsAtOnce = kWarpgroupThreads / kLanes;
  static constexpr int kPasses = Shape::kN / kRowsAtOnce;
  static_assert(Shape::kN % kRowsAtOnce == 0);

  __device__ explicit RowLanes(uint32_t thread)
      : first_row(thread % ptx::kWarpSize / kLanes * kWarpgroupWarps + thread / ptx::kWarpSize),
        byte(thread % kLanes * sizeof(Piece)) {}

  // The passes that would take a thread from row `top` to the end of w.
  __device__ static uint32_t passes(uint32_t top, uint32_t rows) {
    return ceil_div(rows - min(top, rows), kRowsAtOnce);
  }

  // Where this thread's piece goes, or the one that lies `ahead` pieces further on.
  __device__ Piece* place(typename Producer::Stage& stage, int pass, int ahead = 0) const {
    const int rows = pass * kRowsAtOnce;
    const uint32_t offset =
        swizzled_offset<kRowBytes>(first_row + rows % kAtomRows, byte + ahead * sizeof(Piece));
    return reinterpret_cast<Piece*>(stage.w + offset + rows / kAtomRows * kAtomRows * kRowBytes);
  }

  uint32_t first_row;  // in a tile
  uint32_t byte;       // in a row's K step
};

}  // namespace mirgemm::sm90
