// What follows from a Hopper kernel's catalogue entry. Plain C++, so the planner and its tests
// see the same numbers as the kernel.
#pragma once

#include <algorithm>
#include <numeric>

#include "core/math.h"
#include "core/operand.h"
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
inline constexpr int kAlignerWarps = kGroupWarps;
inline constexpr int kWarpRows = 16;  // of wgmma's 64

// With only 32 rows of wgmma's first operand, each warp fills the upper half of its own.
constexpr int warp_rows_of(int tile_rows) { return std::min(tile_rows / kGroupWarps, kWarpRows); }

// A swapped kernel finishes its sums in patches of one warp's rows of w by this many of x.
inline constexpr int kFragmentRows = 16;

// Scales that vary along K arrive in slabs of this many K steps: one 32-byte sector for each row
// of a row-major float32 grid, and a whole sector for 8 rows of a column-major one.
inline constexpr int kScaleTileSteps = 8;
inline constexpr int kScaleStages = 2;

// A fine kernel's slabs are made of plates instead (fine/cell_loader.cuh).
inline constexpr int kPlateLines = 16;
inline constexpr int kPlateChunks = 8;

// A transposed tile has a row for each value of K, so it comes in panels that each hold this many
// of the operand's rows.
MIRGEMM_HD constexpr int panel_width(DType dtype) { return kSwizzleBytes / bytes_of(dtype); }

// A K step of float32 values leaves rows of half the bytes in each of its parts.
inline constexpr int kTermRowBytes = kSwizzleBytes / 2;
inline constexpr int kTermStages = 2;

// Tiles that the scheduler of a grouped kernel may be ahead of the consumers.
inline constexpr int kWorkTileStages = 4;

struct Layout {
  constexpr explicit Layout(const Kernel& kernel)
      : swaps_ab(kernel.family == Family::sm90_swap_ab),
        warp_rows(warp_rows_of(swaps_ab ? kernel.tile.n : kernel.tile.m)),
        consumer_warps((swaps_ab ? kernel.tile.n : kernel.tile.m) / warp_rows),
        teams(kernel.pingpong ? 2 : 1),
        acc_cols(swaps_ab ? kernel.tile.m : kernel.tile.n),
        promotes((is_fp8(kernel.x) && !kernel.is_fast) || kernel.scaling == Scaling::k_loop ||
                 kernel.bf16x3),
        rounds(promotes && acc_cols > kWidestRound ? 2 : 1),
        burst_steps(burst_steps_of(kernel)),
        orders_bursts(burst_steps > 1 && consumer_warps > kGroupWarps && kernel.scales_in_loop()),
        segment_rows(segment_rows_of(kernel)),
        phases(std::max(segment_rows / std::gcd(kernel.tile.n, segment_rows), 1)),
        segments(ceil_div(segment_rows - (segment_rows / phases) + kernel.tile.n, segment_rows)),
        slab_rows(is_fp8(kernel.x) && !kernel.quantizes ? kernel.tile.m : 0),
        x_groups(slab_rows / kPlateLines),
        w_groups(ceil_div(segments, kPlateLines)),
        slab_chunks(kPlateChunks * plates_along_k()),
        can_pair(!kernel.grouped && !kernel.aligns && (!swaps_ab || kernel.tile.m >= 128)),
        can_split(!kernel.grouped && swaps_ab && kernel.tile.m <= 128 && warp_rows == kWarpRows),
        stages_tile(!kernel.grouped && swaps_ab && kernel.tile.m >= 32),
        stage_bytes(((kernel.tile.m * bytes_of(kernel.x)) + (kernel.tile.n * bytes_of(kernel.w))) *
                    kernel.tile.k),
        parts_bytes(kernel.bf16x3 ? kTermStages * kBf16Terms * acc_cols * kTermRowBytes : 0) {
    const int limit = (kSmSharedBytes / kernel.blocks_per_sm) - kDriverSharedBytes;
    const int room = limit - bookkeeping_bytes(kernel) - parts_bytes;
    const int atom_bytes = consumer_warps * kAtomBytes;
    const int slot_bytes = stage_bytes + (kernel.aligns ? kernel.tile.n * kVectorBytes : 0);
    if (swaps_ab) {
      // Room for all of the tile: in fp32, with the slots that an uneven split skips, or in 16
      // bits. A tile whose scales take the room of a stage goes in halves.
      store_rows = kernel.tile.m / (kernel.is_fine() && kernel.tile.m == 256 ? 2 : 1);
      const int bands = store_rows / kFragmentRows;
      staging_atoms = can_split ? bands + 1 : (stages_tile ? ceil_div(bands, 2) : 1);
    } else {
      // Room for all of the tile in 16 bits, unless that leaves too few stages. Few tiles share an
      // expert's weights, so those seldom come from L2, and need one more.
      constexpr int kPanelAtoms = kWarpRows / kAtomRows;
      store_rows = kWarpRows * (kernel.grouped ? 1 : kGroupWarps);
      const int least_stages = kernel.grouped ? 4 : 3;
      const int spare_panels = (room - (least_stages * slot_bytes)) / (kPanelAtoms * atom_bytes);
      staging_atoms = kPanelAtoms * std::min(ceil_div(acc_cols * 2, kSwizzleBytes), spare_panels);
    }
    stages = std::min(kMostStages, (room - (staging_atoms * atom_bytes)) / slot_bytes);
    shared_bytes = round_up(bookkeeping_bytes(kernel) + parts_bytes + (stages * slot_bytes) +
                                (staging_atoms * atom_bytes),
                            kAtomBytes);
  }

  bool swaps_ab;
  int warp_rows;  // of wgmma's first operand, that a warp fills
  int consumer_warps;
  int teams;     // of consumers, each with a tile of its own
  int acc_cols;  // of wgmma's result: rows of w, or if swapped of x

  // Each K step is summed from zero and then added to the tile's sums, in one or two rounds.
  bool promotes;
  int rounds;

  // Steps of a straight kernel that overlap, and whether its warpgroups start them in turn.
  int burst_steps;
  bool orders_bursts;

  // Rows of w that share a scale in the K loop. A tile can start at this many places in a segment,
  // and reaches into at most this many segments.
  int segment_rows;
  int phases;
  int segments;
  int slab_rows;  // of x, where its scales come from memory

  // A fine kernel's slab has this many plates of each operand, by this many chunks.
  int x_groups;
  int w_groups;
  int slab_chunks;

  bool can_pair;     // has an operand that is worth sharing with a second block
  bool can_split;    // K, among the blocks of a cluster
  bool stages_tile;  // a swapped kernel's whole 16-bit tile of y, for TMA to store

  int stage_bytes;
  int parts_bytes;     // of a kernel that splits float32
  int store_rows = 0;  // of y, that TMA stores at once
  int stages = 0;
  int staging_atoms = 0;  // for each consumer warp
  int shared_bytes = 0;

 private:
  // A thread holds the tile's sums and one round's partial sums, and has registers for about 200.
  static constexpr int kWidestRound = 192;
  static constexpr int kMostStages = 12;
  static constexpr int kFloatBytes = 4;

  // Bursts need registers for the sums of two steps. Among the tiles that have them, these gain.
  [[nodiscard]] constexpr int burst_steps_of(const Kernel& kernel) const {
    if (swaps_ab || !is_fp8(kernel.w) || !promotes) return 1;
    if (kernel.is_fine() || kernel.aligns || kernel.grouped) return 1;
    if (consumer_warps == kGroupWarps) return 4;
    if (kernel.scales_in_loop()) return acc_cols >= 96 && acc_cols <= 136 ? 2 : 1;
    return acc_cols <= 96 ? 4 : 1;
  }

  // Each segment costs two multiplications in each K step, so a straight tile has at most three.
  static constexpr int segment_rows_of(const Kernel& kernel) {
    constexpr int kUsualBlock = 128;
    if (kernel.is_fine()) return kernel.grain.w_rows;
    if (kernel.family == Family::sm90_swap_ab) return kWarpRows;
    const int aligned = std::gcd(kernel.tile.n, kUsualBlock);
    return kernel.tile.n <= 3 * aligned || !kernel.scales_in_loop() ? aligned : kUsualBlock;
  }

  // The scale warps fetch a slab at once, and have fewer registers beside several warpgroups.
  [[nodiscard]] constexpr int plates_along_k() const {
    const int most = (consumer_warps > kGroupWarps ? 12 : 20) / std::max(x_groups + w_groups, 1);
    return most >= 4 ? 4 : std::clamp(most, 1, 2);
  }

  [[nodiscard]] constexpr int cells_bytes(const Kernel& kernel) const {
    if (!kernel.is_fine()) return 0;
    return kScaleStages * (x_groups + w_groups) * kPlateLines * slab_chunks * kFloatBytes;
  }

  // Scales, origins and barriers.
  [[nodiscard]] constexpr int bookkeeping_bytes(const Kernel& kernel) const {
    constexpr int kBarrierBytes = 512;
    int floats = teams * (kernel.tile.m + (2 * kernel.tile.n));
    if (kernel.scales_in_loop() && !kernel.is_fine()) {
      floats += kScaleStages * kScaleTileSteps * (slab_rows + round_up(segments, 4));
    }
    if (kernel.quantizes) floats += (kMostStages + 1 + kQuantizerWarps) * kernel.tile.m;
    return (floats * kFloatBytes) + cells_bytes(kernel) + kBarrierBytes;
  }
};

}  // namespace mirgemm::sm90
