// What follows from a Hopper kernel's catalogue entry. Plain C++, so the planner and its tests
// see the same numbers as the kernel.
#pragma once

#include <algorithm>
#include <numeric>

#include "core/math.h"
#include "plan/kernel.h"

namespace mirgemm::sm90 {

inline constexpr int kSharedBytesLimit = 227 * 1024;

// Operand and output tiles have rows of 128 bytes, swizzled in atoms of 8 rows.
inline constexpr int kSwizzleBytes = 128;
inline constexpr int kAtomRows = 8;
inline constexpr int kAtomBytes = kAtomRows * kSwizzleBytes;

inline constexpr int kConsumerWarps = 8;
inline constexpr int kWarpRows = 16;

// Scales that vary along K arrive in slabs of this many K steps: one 32-byte sector for each row
// of a row-major float32 grid, and a whole sector for 8 rows of a column-major one.
inline constexpr int kSlabSteps = 8;
inline constexpr int kSlabSlots = 2;

struct Layout {
  constexpr explicit Layout(const Kernel& kernel)
      : rounds(kernel.tile.n > kWidestRound ? 2 : 1),
        round_cols(kernel.tile.n / rounds),
        segment_cols(std::gcd(kernel.tile.n, 128)),
        segments(kernel.tile.n / segment_cols),
        stage_bytes((kernel.tile.m + kernel.tile.n) * kernel.tile.k) {
    constexpr int kFloatBytes = 4;
    constexpr int kBookkeepingBytes = 256;  // barriers, and the origin of a tile
    const int slab_floats = kernel.scaling == Scaling::k_loop
                                ? kSlabSlots * kSlabSteps * (kernel.tile.m + round_up(segments, 4))
                                : 0;
    const int epilogue_floats = kernel.tile.m + (2 * kernel.tile.n);
    const int taken_bytes = (kernel.stages * stage_bytes) +
                            ((slab_floats + epilogue_floats) * kFloatBytes) + kBookkeepingBytes;
    const int atoms_of_16_bit_rows =
        kWarpRows / kAtomRows * ceil_div(kernel.tile.n * 2, kSwizzleBytes);
    staging_atoms = std::min(atoms_of_16_bit_rows,
                             (kSharedBytesLimit - taken_bytes) / (kConsumerWarps * kAtomBytes));
    shared_bytes =
        round_up(taken_bytes + (kConsumerWarps * staging_atoms * kAtomBytes), kAtomBytes);
  }

  // A thread holds the tile's sums and one round's partial sums, and has registers for about 200.
  static constexpr int kWidestRound = 192;

  int rounds;  // wgmma batches in one K step
  int round_cols;

  // Tiles start on segment boundaries, so a segment never straddles a 128-row block of w.
  int segment_cols;
  int segments;

  int stage_bytes;
  int staging_atoms = 0;  // for each consumer warp
  int shared_bytes = 0;
};

}  // namespace mirgemm::sm90
