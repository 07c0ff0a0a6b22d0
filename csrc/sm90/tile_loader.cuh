// The producer thread: it keeps the stage ring filled with tiles of x and w.
#pragma once

#include "ptx/grid_dependency.cuh"
#include "ptx/tma.cuh"
#include "sm90/tile_walk.cuh"

namespace mirgemm::sm90 {

// Loads one operand's tiles, kRows x kRowBytes each, along a band of its rows.
//
// A tile that both blocks of a pair need is loaded half by each, and multicast into both. Of a tile
// at the operand's edge only the rows that exist are loaded, or if it is transposed, the panels:
// TMA would fill the others with zeros, but several times slower than it copies. What they hold
// instead reaches only outputs that are never stored.
template <typename C, int kRows, int kRowBytes>
class BandLoader {
 public:
  // Where a pair overhangs the operand, the block beyond it loads the same rows as its peer.
  __device__ BandLoader(const OperandMaps& maps, OperandForm form, uint32_t batch, uint32_t rows,
                        uint32_t first_row, bool is_shared)
      : matrix_(form.is_batched ? batch : 0),
        is_transposed_(C::kTakesTransposed && form.is_transposed) {
    if (first_row >= rows) first_row -= kRows;
    uint32_t count = min(rows - first_row, kRows);
    if (is_transposed_) count = round_up(count, kPanelWidth);
    bytes_ = count * kRowBytes;
    map_ = count == kRows || is_transposed_ ? &maps.whole : &maps.edge;
    multicasts_ = is_shared && count == kRows;
    own_part_ = multicasts_ ? cuda::ptx::get_sreg_cluster_ctarank() * (kRows / 2) : 0;
    own_rows_ = multicasts_ ? kRows / 2 : count;
    row_ = first_row + own_part_;
  }

  // That arrive in this block for each tile.
  __device__ uint32_t bytes() const { return bytes_; }
  __device__ bool multicasts() const { return multicasts_; }

  template <ptx::LoadMode kMode>
  __device__ void load(uint8_t* tile, uint32_t k, uint64_t* full) const {
    for_each_box(k, [&](ptx::Corner corner, uint32_t rows_before) {
      uint8_t* box = tile + ((kMode.to_pair ? own_part_ : 0) + rows_before) * kRowBytes;
      ptx::load_box<kMode>(box, map_, corner, full);
    });
  }

  __device__ void prefetch_map() const { ptx::prefetch_tensor_map(map_); }

  __device__ void prefetch(uint32_t k) const {
    for_each_box(k, [&](ptx::Corner corner, uint32_t) { ptx::prefetch_box(map_, corner); });
  }

 private:
  static constexpr uint32_t kPanelWidth = panel_width(C::kWType);

  // Calls visit(corner, rows of this block's part that come before the box).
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
  uint32_t own_part_;
  uint32_t own_rows_;
  uint32_t row_;
  bool is_transposed_;
  bool multicasts_;
};

// For an operand that other warps load.
struct NoLoader {
  __device__ explicit NoLoader(const auto&... /*as for BandLoader*/) {}
  __device__ uint32_t bytes() const { return 0; }
  __device__ bool multicasts() const { return false; }
  template <ptx::LoadMode kMode>
  __device__ void load(uint8_t*, uint32_t, uint64_t*) const {}
  __device__ void prefetch_map() const {}
  __device__ void prefetch(uint32_t) const {}
};

template <typename C>
struct Bands {
  __device__ Bands(const Params& params, WorkTile origin)
      : x(params.x_maps, params.x_form, origin.batch, x_rows(params, origin), origin.row,
          C::kSwapAB && is_paired(params)),
        w(params.w_maps, params.w_form, C::kGrouped ? origin.expert : origin.batch, params.n,
          origin.col, !C::kSwapAB && is_paired(params)) {}

  __device__ static bool is_paired(const Params& params) {
    return C::kCanPair && params.sharing_blocks > 1;
  }

  // Maps cannot be made for each expert's edge. So an expert gets half a tile or a whole one, with
  // whatever rows follow its own.
  __device__ static uint32_t x_rows(const Params& params, WorkTile origin) {
    if (C::kGrouped) return origin.row + round_up(origin.row_end - origin.row, C::kTileM / 2);
    return params.m;
  }

  __device__ void prefetch_maps() const {
    x.prefetch_map();
    w.prefetch_map();
  }

  std::conditional_t<C::kQuantizes, NoLoader, BandLoader<C, C::kTileM, kSwizzleBytes>> x;
  std::conditional_t<C::kAligns, NoLoader, BandLoader<C, C::kTileN, C::kWRowBytes>> w;
};

// Memory would idle from the last load of the kernel before until this one may load. So the first
// weights go to L2 meanwhile, which is safe even if that kernel is still writing them.
template <typename C>
__device__ inline void prefetch_tiles(const Params& params, SharedMemory<C>& shared) {
  if (!ptx::elect_one()) return;
  if constexpr (C::kGrouped) {
    // Which weights come first is not known yet, but their maps are.
    for (const uint32_t rows : {C::kTileM / 2, C::kTileM}) {
      Bands<C>(params, {.row_end = rows}).prefetch_maps();
    }
  } else {
    const Bands<C> bands(params, PersistentScheduler<C>(params, shared).origin());
    bands.prefetch_maps();
    const StepRange steps = own_steps<C>(params);
    const uint32_t end = steps.first + min(steps.count, params.prefetch_steps);
#pragma unroll 1
    for (uint32_t step = steps.first; step < end; ++step) bands.w.prefetch(step * C::kTileK);
  }
}

// One thread among busy warps takes about eight cycles for an instruction and forty for a branch,
// and a small tile's K step lasts only 250. So whatever can be is decided outside this loop.
template <bool kMulticasts, bool kReadsWOnce, typename C>
__device__ inline void load_steps(SharedMemory<C>& shared, const TileScheduler<C>& walk,
                                  const Bands<C>& bands, StepRange steps,
                                  PipelineState<C::kStages>& ring) {
  namespace cp = cuda::ptx;
  constexpr ptx::LoadMode kXMode{.to_pair = kMulticasts && C::kSwapAB};
  constexpr ptx::LoadMode kWMode{.to_pair = kMulticasts && !C::kSwapAB, .is_once = kReadsWOnce};
  const uint32_t end = steps.first + steps.count;
#pragma unroll 1
  for (uint32_t step = steps.first; step < end; ++step) {
    auto& stage = shared.stages[ring.slot()];
    const uint32_t k = step * C::kTileK;
    ring.producer_acquire();
    walk.begin_loading(step);
    cp::mbarrier_arrive_expect_tx(cp::sem_release, cp::scope_cta, cp::space_shared, ring.full(),
                                  bands.x.bytes() * C::kXPanels + bands.w.bytes());
    bands.w.template load<kWMode>(stage.w, k, ring.full());
#pragma unroll
    for (int panel = 0; panel < C::kXPanels; ++panel) {
      bands.x.template load<kXMode>(stage.x[panel], k + panel * (C::kTileK / C::kXPanels),
                                    ring.full());
    }
    // So few stages would not cover the latency of memory.
    if (C::kStages == 3 && step + 2 < end) bands.w.prefetch(k + 2 * C::kTileK);
    ring.advance();
  }
}

// For a whole warp, of which one thread stays. Only that one may read a routed origin, as the
// scheduler waits for no other before it overwrites the slot.
template <typename C>
__device__ inline void load_tiles(const Params& params, SharedMemory<C>& shared) {
  namespace cp = cuda::ptx;
  if (C::kGrouped && !ptx::elect_one()) return;
  const StepRange steps = own_steps<C>(params);
  PipelineState ring(shared.stage_ring);
  TileScheduler<C> walk(params, shared);
  Bands<C> bands(params, walk.origin());
  if (!C::kGrouped && !ptx::elect_one()) return;
  ptx::wait_for_earlier_kernels();

  while (!walk.done()) {
    if (bands.x.multicasts() || bands.w.multicasts()) {
      params.reads_w_once ? load_steps<true, true>(shared, walk, bands, steps, ring)
                          : load_steps<true, false>(shared, walk, bands, steps, ring);
    } else {
      params.reads_w_once ? load_steps<false, true>(shared, walk, bands, steps, ring)
                          : load_steps<false, false>(shared, walk, bands, steps, ring);
    }
    walk.next();
    if (!walk.done()) bands = Bands<C>(params, walk.origin());
  }
  // Any sooner, the next kernel's prefetch would compete with these loads instead of following
  // them.
  ptx::let_next_kernel_start();

  // Consumers wait one stage ahead, so the last step gets an empty stage to wait for.
  ring.producer_acquire();
  cp::mbarrier_arrive(ring.full());

  // A peer's consumers release our stages too, so the block must outlive their last arrival.
  if (params.sharing_blocks == 1) return;
  for (int slot = 0; slot < C::kStages; ++slot, ring.advance()) ring.producer_acquire();
}

}  // namespace mirgemm::sm90
