// Loads the tiles of one operand with TMA.
#pragma once

#include "ptx/tma.cuh"
#include "sm90/part.cuh"

namespace mirgemm::sm90 {

// Loads tiles of kRows x kRowBytes along K, from one run of an operand's rows. kPanelWidth is 0 if
// the operand is never transposed.
//
// A tile that both blocks of a pair need is loaded half by each, and multicast into both.
//
// Of a tile at the operand's edge, only the rows that exist are loaded, or the panels if it is
// transposed. TMA would fill the others with zeros, but several times more slowly than it copies.
// The stale bytes that they hold instead reach only outputs that are never stored.
template <int kRows, int kRowBytes, uint32_t kPanelWidth>
class OperandLoader {
 public:
  // Where a pair overhangs the operand, the block beyond it loads the same rows as its peer.
  __device__ OperandLoader(const OperandMaps& maps, OperandForm form, uint32_t batch, uint32_t rows,
                           uint32_t first_row, bool is_shared)
      : matrix_(form.is_batched ? batch : 0),
        is_transposed_(kPanelWidth > 0 && form.is_transposed) {
    if (first_row >= rows) first_row -= kRows;
    uint32_t count = min(rows - first_row, kRows);
    if (is_transposed_) count = round_up(count, kPanelWidth);
    bytes_ = count * kRowBytes;
    multicasts_ = is_shared && count == kRows;
    map_ = multicasts_ ? &maps.half : count == kRows ? &maps.whole : &maps.edge;
    if (is_transposed_) map_ = &maps.whole;
    own_offset_ = multicasts_ ? cuda::ptx::get_sreg_cluster_ctarank() * (kRows / 2) : 0;
    own_rows_ = multicasts_ ? kRows / 2 : count;
    row_ = first_row + own_offset_;
  }

  // That arrive in this block for each tile.
  __device__ uint32_t bytes() const { return bytes_; }
  __device__ bool multicasts() const { return multicasts_; }

  template <ptx::LoadMode kMode>
  __device__ void load(uint8_t* tile, uint32_t k, uint64_t* full) const {
    for_each_box(k, [&](ptx::Corner corner, uint32_t rows_before) {
      uint8_t* box = tile + ((kMode.to_pair ? own_offset_ : 0) + rows_before) * kRowBytes;
      ptx::load_box<kMode>(box, map_, corner, full);
    });
  }

  __device__ void prefetch_map() const { ptx::prefetch_tensor_map(map_); }

  __device__ void prefetch(uint32_t k) const {
    for_each_box(k, [&](ptx::Corner corner, uint32_t) { ptx::prefetch_box(map_, corner); });
  }

 private:
  // Calls visit(corner, rows of this block's share that come before the box).
  template <typename Visit>
  __device__ void for_each_box(uint32_t k, Visit visit) const {
    if (is_transposed_) {
#pragma unroll 1
      for (uint32_t row = 0; row < own_rows_; row += kPanelWidth)
        visit({row_ + row, k, matrix_}, row);
    } else {
      visit({k, row_, matrix_}, 0);
    }
  }

  const CUtensorMap* map_;
  uint32_t matrix_;
  uint32_t bytes_;
  uint32_t own_offset_;
  uint32_t own_rows_;
  uint32_t row_;
  bool is_transposed_;
  bool multicasts_;
};

// For a gated tile, whose halves are the same rows of two weights.
template <int kRows, int kRowBytes>
struct GatedLoader {
  using Half = OperandLoader<kRows / 2, kRowBytes, /*kPanelWidth=*/0>;

  __device__ uint32_t bytes() const { return 2 * gate.bytes(); }
  __device__ bool multicasts() const { return gate.multicasts(); }

  template <ptx::LoadMode kMode>
  __device__ void load(uint8_t* tile, uint32_t k, uint64_t* full) const {
    gate.template load<kMode>(tile, k, full);
    up.template load<kMode>(tile + kRows / 2 * kRowBytes, k, full);
  }

  __device__ void prefetch_map() const { gate.prefetch_map(), up.prefetch_map(); }
  __device__ void prefetch(uint32_t k) const { gate.prefetch(k), up.prefetch(k); }

  Half gate;
  Half up;
};

// Takes its place for an operand that the helper warps load.
struct NoLoader {
  __device__ explicit NoLoader(const auto&... /*as for OperandLoader*/) {}
  __device__ uint32_t bytes() const { return 0; }
  __device__ bool multicasts() const { return false; }
  template <ptx::LoadMode kMode>
  __device__ void load(uint8_t*, uint32_t, uint64_t*) const {}
  __device__ void prefetch_map() const {}
  __device__ void prefetch(uint32_t) const {}
};

}  // namespace mirgemm::sm90
