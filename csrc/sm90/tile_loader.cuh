// The producer thread: it keeps the stage ring filled with tiles of x and w.
#pragma once

#include "sm90/block.cuh"

namespace mirgemm::sm90 {

// Loads one operand's tiles, kRows x 128 bytes each, along a band of its rows.
//
// A tile that both blocks of the cluster need is loaded half by each, and multicast into both. Of
// a tile at the operand's edge only the rows that exist are loaded: TMA would fill the others with
// zeros, but several times slower than it copies. What they hold instead reaches only outputs that
// are never stored.
template <int kRows>
class BandLoader {
 public:
  __device__ BandLoader(const OperandMaps& maps, uint32_t rows, uint32_t first_row,
                        bool is_shared) {
    const uint32_t count = first_row < rows ? min(rows - first_row, kRows) : 0;
    bytes_ = count * kSwizzleBytes;
    map_ = count == kRows ? &maps.whole : &maps.edge;
    multicasts_ = is_shared && count == kRows;
    own_part_ = multicasts_ ? cuda::ptx::get_sreg_cluster_ctarank() * (kRows / 2) : 0;
    row_ = first_row + own_part_;
  }

  // That arrive in this block for each tile.
  __device__ uint32_t bytes() const { return bytes_; }

  __device__ void load(uint8_t* tile, uint32_t k, uint64_t* full) const {
    namespace cp = cuda::ptx;
    constexpr uint16_t kBothBlocks = 0b11;
    const int32_t coordinates[]{static_cast<int32_t>(k), static_cast<int32_t>(row_)};
    if (multicasts_) {
      cp::cp_async_bulk_tensor(cp::space_cluster, cp::space_global,
                               tile + own_part_ * kSwizzleBytes, map_, coordinates, full,
                               uint16_t{kBothBlocks});
    } else if (bytes_ > 0) {
      cp::cp_async_bulk_tensor(cp::space_cluster, cp::space_global, tile, map_, coordinates, full);
    }
  }

 private:
  const CUtensorMap* map_;
  uint32_t bytes_;
  uint32_t own_part_;
  uint32_t row_;
  bool multicasts_;
};

template <typename C>
__device__ inline void load_tiles(const Params& params, SharedMemory<C>& shared) {
  namespace cp = cuda::ptx;
  Cursor ring(shared.stage_ring);
  for (TileWalk walk(params); !walk.done(); walk.next()) {
    const Origin origin = walk.origin<C>();
    const BandLoader<C::kTileM> x(params.x_maps, params.m, origin.row, /*is_shared=*/false);
    const BandLoader<C::kTileN> w(params.w_maps, params.n, origin.col, params.cluster_blocks > 1);
#pragma unroll 1
    for (uint32_t step = 0; step < params.k_steps; ++step) {
      auto& stage = shared.stages[ring.slot()];
      ring.wait_until_empty();
      cp::mbarrier_arrive_expect_tx(cp::sem_release, cp::scope_cta, cp::space_shared, ring.full(),
                                    x.bytes() + w.bytes());
      w.load(stage.w, step * C::kTileK, ring.full());
      x.load(stage.x, step * C::kTileK, ring.full());
      ring.advance();
    }
  }

  // Consumers wait one stage ahead, so the last step gets an empty stage to wait for.
  ring.wait_until_empty();
  cp::mbarrier_arrive(ring.full());

  // The peer's consumers release our stages too, so the block must outlive their last arrival.
  for (int slot = 0; slot < C::kStages; ++slot, ring.advance()) ring.wait_until_empty();
}

}  // namespace mirgemm::sm90
