// What follows from a Hopper kernel's catalogue entry. Plain C++, so the planner and its tests
// see the same numbers as the kernel.
#pragma once

#include <algorithm>
#include <numeric>

#include "core/math.h"
#include "plan/kernel.h"

namespace mirgemm::sm90 {

// Of an SM's shared memory, the driver takes a little for each block.
inline constexpr int kSmSharedBytes = 228 * 1024;
inline constexpr int kDriverSharedBytes = 1024;

// Operand and output tiles have rows of 128 bytes, swizzled in atoms of 8 rows.
inline constexpr int kSwizzleBytes = 128;
inline constexpr int kAtomRows = 8;
inline constexpr int kAtomBytes = kAtomRows * kSwizzleBytes;

// Where a byte lies in a tile whose rows of kRowBytes (64 or 128) TMA has swizzled.
template <int kRowBytes = kSwizzleBytes>
MIRGEMM_HD constexpr uint32_t swizzled_offset(uint32_t row, uint32_t byte) {
  constexpr int kChunkBytes = 16;
  const uint32_t line = row * kRowBytes / kSwizzleBytes;
  return (row * kRowBytes) + (byte ^ (line % (kRowBytes / kChunkBytes) * kChunkBytes));
}

inline constexpr int kGroupWarps = 4;
inline constexpr int kProducerWarps = kGroupWarps;
inline constexpr int kQuantizerWarps = kGroupWarps;
inline constexpr int kSplitterWarps = kGroupWarps;
inline constexpr int kWarpRows = 16;  // of wgmma's 64

// A swapped kernel finishes its sums in patches of one warp's rows of w by this many of x.
inline constexpr int kPatchRows = 16;

// Scales that vary along K arrive in slabs of this many K steps: one 32-byte sector for each row
// of a row-major float32 grid, and a whole sector for 8 rows of a column-major one.
inline constexpr int kSlabSteps = 8;
inline constexpr int kSlabSlots = 2;

// A transposed tile has a row for each value of K, so it comes in panels that each hold this many
// of the operand's rows.
MIRGEMM_HD constexpr int panel_width(DType dtype) { return kSwizzleBytes / bytes_of(dtype); }

// A K step of float32 values leaves rows of half the bytes in each of its parts.
inline constexpr int kPartRowBytes = kSwizzleBytes / 2;
inline constexpr int kPartSlots = 2;

// Tiles that the scheduler of a grouped kernel may be ahead of the consumers.
inline constexpr int kOriginSlots = 4;

struct Layout {
  constexpr explicit Layout(const Kernel& kernel)
      : is_swapped(kernel.family == Family::sm90_swapped),
        consumer_warps((is_swapped ? kernel.tile.n : kernel.tile.m) / kWarpRows),
        sum_cols(is_swapped ? kernel.tile.m : kernel.tile.n),
        promotes(is_fp8(kernel.x) || kernel.scaling == Scaling::k_loop || kernel.splits),
        rounds(promotes && sum_cols > kWidestRound ? 2 : 1),
        segment_rows(is_swapped ? kWarpRows : std::gcd(kernel.tile.n, 128)),
        segments(kernel.tile.n / segment_rows),
        slab_rows(is_fp8(kernel.x) && !kernel.quantizes ? kernel.tile.m : 0),
        reads_scales_ahead(!is_swapped && kernel.tile.n <= 128),
        can_pair(!kernel.grouped && (!is_swapped || kernel.tile.m >= 128)),
        can_split(!kernel.grouped && is_swapped && kernel.tile.m <= 128),
        stages_tile(!kernel.grouped && is_swapped && kernel.tile.m >= 32),
        stage_bytes(((kernel.tile.m * bytes_of(kernel.x)) + (kernel.tile.n * bytes_of(kernel.w))) *
                    kernel.tile.k),
        parts_bytes(kernel.splits ? kPartSlots * kFloatParts * sum_cols * kPartRowBytes : 0) {
    const int limit = (kSmSharedBytes / kernel.blocks_per_sm) - kDriverSharedBytes;
    const int room = limit - bookkeeping_bytes(kernel) - parts_bytes;
    const int atom_bytes = consumer_warps * kAtomBytes;
    if (is_swapped) {
      // Room for all of the tile: in fp32, with the slots that an uneven split skips, or in 16
      // bits.
      const int bands = kernel.tile.m / kPatchRows;
      staging_atoms = can_split ? bands + 1 : (stages_tile ? ceil_div(bands, 2) : 1);
      stages = std::min(kMostStages, (room - (staging_atoms * atom_bytes)) / stage_bytes);
    } else {
      // Staging gets what the stages leave, up to a warp's whole rows in 16 bits.
      constexpr int kPipelineBytes = 196 * 1024;
      stages = std::min(kMostStages, (kPipelineBytes - parts_bytes) / stage_bytes);
      staging_atoms = std::min(kWarpRows / kAtomRows * ceil_div(sum_cols * 2, kSwizzleBytes),
                               (room - (stages * stage_bytes)) / atom_bytes);
    }
    shared_bytes = round_up(bookkeeping_bytes(kernel) + parts_bytes + (stages * stage_bytes) +
                                (staging_atoms * atom_bytes),
                            kAtomBytes);
  }

  bool is_swapped;
  int consumer_warps;
  int sum_cols;  // of wgmma's result: rows of w, or if swapped of x

  // Each K step is summed from zero and then added to the tile's sums, in one or two rounds.
  bool promotes;
  int rounds;

  // Rows of w that share a scale in the K loop. Tiles start on segment boundaries, so a segment
  // never straddles a 128-row block.
  int segment_rows;
  int segments;
  int slab_rows;            // of x, where its scales come from memory
  bool reads_scales_ahead;  // by one K step

  bool can_pair;     // has an operand that is worth sharing with a second block
  bool can_split;    // K, among the blocks of a cluster
  bool stages_tile;  // a swapped kernel's whole 16-bit tile of y, for TMA to store

  int stage_bytes;
  int parts_bytes;  // of a kernel that splits float32
  int stages = 0;
  int staging_atoms = 0;  // for each consumer warp
  int shared_bytes = 0;

 private:
  // A thread holds the tile's sums and one round's partial sums, and has registers for about 200.
  static constexpr int kWidestRound = 192;
  static constexpr int kMostStages = 12;

  // Scales, origins and barriers.
  [[nodiscard]] constexpr int bookkeeping_bytes(const Kernel& kernel) const {
    constexpr int kFloatBytes = 4;
    constexpr int kBarrierBytes = 512;
    int floats = kernel.tile.m + (2 * kernel.tile.n);
    if (kernel.scales_in_loop()) {
      floats += kSlabSlots * kSlabSteps * (slab_rows + round_up(segments, 4));
    }
    if (kernel.quantizes) floats += (kMostStages + 1 + kQuantizerWarps) * kernel.tile.m;
    return (floats * kFloatBytes) + kBarrierBytes;
  }
};

}  // namespace mirgemm::sm90
