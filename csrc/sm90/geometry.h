// What all parts of a Hopper kernel agree on: the tile, how the consumer warps cover it, and how
// tiles lie in shared memory.
#pragma once

#include <cstdint>

#include "config/kernel.h"
#include "core/math.h"
#include "core/operand.h"

namespace mirgemm::sm90 {

// Operand and output tiles have rows of 128 bytes, swizzled in atoms of 8 rows.
inline constexpr int kSwizzleBytes = 128;
inline constexpr int kAtomRows = 8;
inline constexpr int kAtomBytes = kAtomRows * kSwizzleBytes;

// Where a byte lies in a tile whose rows of kRowBytes (32, 64 or 128) are swizzled as by TMA.
template <int kRowBytes = kSwizzleBytes>
MIRGEMM_HD constexpr uint32_t swizzled_offset(uint32_t row, uint32_t byte) {
  constexpr int kChunkBytes = 16;
  const uint32_t line = row * kRowBytes / kSwizzleBytes;
  return (row * kRowBytes) + (byte ^ (line % (kRowBytes / kChunkBytes) * kChunkBytes));
}

// The tile of a column-major operand has a row for each value of K. It is loaded in panels, each of
// which holds this many of the operand's rows.
MIRGEMM_HD constexpr int panel_width(DType dtype) { return kSwizzleBytes / bytes_of(dtype); }

inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpThreads;
inline constexpr int kWarpRows = 16;  // of wgmma's 64
inline constexpr int kFloatBytes = 4;
inline constexpr int kSmRegisters = 64 * 1024;

// A mainloop promotes this many of wgmma's columns at most in one round. A thread then holds the
// tile's accumulators and that round's partial ones, in about 200 registers.
inline constexpr int kWidestRound = 192;

// A consumer warpgroup takes 64 rows of wgmma's operand A, and all of the tile's operand B. A is x,
// or with swap-AB it is w.
struct Geometry {
  constexpr explicit Geometry(const Kernel& kernel)
      : swaps_ab(kernel.swaps_ab()),
        x(kernel.x),
        w(kernel.w),
        w_is_transposed(kernel.w_is_transposed),
        tile(kernel.tile),
        acc_cols(swaps_ab ? tile.m : tile.n),
        out_cols(kernel.out_cols()),
        takes_siblings(kernel.takes_siblings()),
        can_fold(!swaps_ab && tile.m == 128 && is_fp8(w) && kernel.producer == ProducerKind::tma &&
                 !kernel.is_grouped()),
        consumer_warps(a_rows() / kWarpRows),
        tensor_step_cycles(acc_cols * consumer_warps / 2 * tile.k * bytes_of(x) / kSwizzleBytes),
        tiles_in_flight(kernel.is_pingpong() ? 2 : 1),
        draws_tiles(tile.m >= 64 && !kernel.mainloop_quantizes()),
        queued_tiles(draws_tiles && tile.m * tile.n < 128 * 256 ? 16 : 8),
        prefetches_scales(!kernel.is_grouped() && (warpgroups() == 1 || kernel.is_fine())),
        register_pool(kernel.is_lean() ? (warpgroups() + 1) * kLeanRegisters
                                       : kSmRegisters / kWarpgroupThreads) {}

  [[nodiscard]] constexpr int a_rows() const { return swaps_ab ? tile.n : tile.m; }
  [[nodiscard]] constexpr int warpgroups() const { return consumer_warps / kWarpgroupWarps; }

  bool swaps_ab;
  DType x;
  DType w;
  bool w_is_transposed;
  Tile tile;
  int acc_cols;  // of wgmma's result, which are the rows of B
  int out_cols;  // of y in a tile: tile.n, or half of it if the other half is a gate's `up`
  bool takes_siblings;
  bool can_fold;  // its schedule of pairs
  int consumer_warps;

  // For each column of each warp, the tensor cores take half a cycle for 128 bytes of a row of x.
  int tensor_step_cycles;
  int tiles_in_flight;  // 2 in a ping-pong kernel, where each warpgroup takes a whole tile

  // It can take its tiles from a counter. A kernel for fewer rows is short, and its start must be
  // too. One that keeps its rows of x must stay with them.
  bool draws_tiles;
  int queued_tiles;  // that it may have drawn; the largest tiles have few stages, and little room

  // With several warpgroups, that would delay the first step by 0.3 us. Only fine-grained scales
  // make up for it there.
  bool prefetches_scales;

  int register_pool;  // that one thread of each warpgroup has between them
};

}  // namespace mirgemm::sm90
