// The tile scheduler of dense products. A cluster's first tile is given by its index in the grid.
//
// In a short call, clusters take the further tiles in turn, so each role works out its next one by
// itself. In a longer one they take them from a tile counter, so that an SM which another kernel
// holds costs only its share. Some steps before the producer needs the next tile it says so. A
// thread of the scale warps in the cluster's first block then draws it, finds where it lies, and
// passes that to all roles through a queue. The producer has no time for either: finding a tile
// takes one thread about a thousand cycles, and consumers end a tile only once the first stage of
// the next is full.
//
// Every tile scheduler has this interface. An object of it is one role's position in the block's
// sequence of work tiles.
#pragma once

#include "ptx/cluster.cuh"
#include "sm90/part.cuh"

namespace mirgemm::sm90 {

// The K step before which a block asks for its next tile. It is as late as possible, so that the
// order of draws is that in which blocks become free, and yet early enough for the answer to come
// in time.
__device__ inline uint32_t step_to_draw_at(const WorkTile& tile) {
  constexpr uint32_t kLeadSteps = 6;
  return tile.k_end - min(tile.k_steps(), kLeadSteps);
}

// A work tile's index, and its cluster's place in the grid of tiles.
struct alignas(kVectorBytes) TilePlace {
  uint32_t index;
  uint32_t m;
  uint32_t n;       // among the tiles of its weight
  uint32_t matrix;  // that weight, or else the batch
};

// All that consumers need of their next work tile. The tensor cores idle between tiles, where it
// would cost 400 cycles to work this out.
struct alignas(kVectorBytes) Briefing {
  uint32_t index;
  uint32_t row;
  uint32_t k_steps;
};

// With kHasParts, several work tiles may belong to one tile.
template <typename TileShape, bool kHasParts = false>
class PersistentScheduler {
  // The producer is at most a round of stages ahead of the consumers, so no role is further behind
  // the last tile drawn than two more than that. A longer queue needs no barriers to free an entry.
  static constexpr uint32_t kQueueSize = TileShape::kDrawsTiles ? TileShape::kQueuedTiles : 1;

  // The scale warps are less than three tiles ahead of the consumers.
  static constexpr uint32_t kBriefings = 4;

 public:
  using Shape = TileShape;

  static constexpr int kWarps = 0;           // that it needs for itself, to call run()
  static constexpr bool kIsGrouped = false;  // its tiles belong to experts, and end at row_end
  static constexpr bool kSplitsK = false;    // the blocks of a cluster may share one tile's K
  static constexpr bool kBriefs = Shape::kDrawsTiles && Shape::kTilesInFlight == 1;

  struct State {
    TilePlace places[kQueueSize];
    Briefing briefings[kBriefs ? kBriefings : 1];
    uint64_t full[kQueueSize];
    uint64_t tile_wanted;
  };

  // `followers` threads will each make a Scheduler.
  __device__ static void init(const Params& params, State& state, uint32_t /*followers*/) {
    if (!is_dynamic(params)) return;
    for (uint64_t& barrier : state.full) cuda::ptx::mbarrier_init(&barrier, 1);
    cuda::ptx::mbarrier_init(&state.tile_wanted, 1);
  }

  // It needs no barrier until it moves on, so a role can find its first tile while those are made.
  __device__ PersistentScheduler(const Params& params, State& state)
      : params_(params), place_(place_of(cuda::ptx::get_sreg_clusterid_x())), state_(state) {}

  __device__ bool done() const { return place_.index >= params_.scheduler.work.size(); }

  // The blocks of a pair differ in wgmma's operand A, except in a folded row. Where a pair
  // overhangs y, one of them lies beyond it: that block still takes its part in the loads, and
  // stores nothing.
  __device__ WorkTile tile() const {
    TilePlace place = place_;
    if (params_.sharing_blocks > 1) {
      const uint32_t rank = cuda::ptx::get_sreg_cluster_ctarank();
      uint32_t& own = Shape::kSwapAB ? place.n : place.m;
      own = own * 2 + rank;
      if (Shape::kCanFold && params_.scheduler.fold.is_at(place_.m)) [[unlikely]] {
        asm volatile("");  // a branch, as each instruction here delays the first load
        if (has_neighbour()) place.m -= rank, place.n += rank;
      }
    }
    const OutputTile tile{.row = place.m * Shape::kM,
                          .col = place.n * Shape::kOutCols,
                          .batch = kHasBatches ? place.matrix : 0,
                          .weight = Shape::kTakesSiblings ? place.matrix : 0,
                          .row_end = params_.m};
    return {tile, 0, params_.k_steps()};
  }

  // For whole warps, unless done().
  __device__ void next() {
    if (!is_dynamic(params_)) return take_turn();
    const TilePlace place = receive();
    place_ = {ptx::uniform(place.index), ptx::uniform(place.m), ptx::uniform(place.n),
              ptx::uniform(place.matrix)};
  }

  // The same for the producer thread.
  __device__ void next_alone() {
    if (!is_dynamic(params_)) return take_turn();
    place_ = receive();
  }

  // With kBriefs, the scale warps call this as they come to each further tile, or to the end. One
  // thread writes, and publishes that with the operands of the epilogue before.
  __device__ void brief(const WorkTile& tile, bool is_writer) {
    const Briefing briefing{ptx::uniform(place_.index), tile.row, ptx::uniform(tile.k_steps())};
    if (is_writer) state_.briefings[passed_ % kBriefings] = briefing;
  }

  // Consumers then call this in place of next() and tile(), after that epilogue.
  __device__ WorkTile next_as_briefed() {
    const Briefing briefing = state_.briefings[++passed_ % kBriefings];
    place_.index = ptx::uniform(briefing.index);
    return {{.row = briefing.row, .row_end = params_.m}, 0, ptx::uniform(briefing.k_steps)};
  }

  // The producer calls ask_for_next() before it loads this K step, if the tile has such a step.
  __device__ uint32_t asking_step(const WorkTile& tile) const {
    return is_dynamic(params_) ? step_to_draw_at(tile) : tile.k_end;
  }

  // No thread of a pair's second block waits for this, and a phase must not pass unawaited.
  __device__ void ask_for_next() const {
    if (draws_for_cluster()) cuda::ptx::mbarrier_arrive(&state_.tile_wanted);
  }

  // One thread of the scale warps calls this for each tile, once it has loaded the mainloop's
  // scales. Every work tile is followed by one draw, so their number tells which draw is the last.
  __device__ void draw() const {
    if (!is_dynamic(params_) || !draws_for_cluster()) return;
    gpu::Counter& counter = *params_.scheduler.tile_counter;
    if (passed_ == 0) counter.open();
    ptx::mbarrier_wait(&state_.tile_wanted, passed_ % 2);
    const uint32_t drawn = counter.increment();

    const TilePlace place = place_of(clusters() + drawn);
    const uint32_t entry = passed_ % kQueueSize;
    state_.places[entry] = place;
    cuda::ptx::mbarrier_arrive(&state_.full[entry]);
    if (params_.sharing_blocks > 1) {
      ptx::post_to_peer(/*rank=*/1, &state_.places[entry], place, &state_.full[entry]);
    }
    if (drawn + 1 == params_.scheduler.work.size()) counter.close();
  }

  // For a consumer warpgroup, after the mainloop. Where the work tile is only a part of K, it adds
  // the other parts, or returns false if another block is to finish the tile.
  template <bool kIsBankSensitive>
  __device__ bool fix_up(typename Shape::Accumulators& /*acc*/, uint32_t /*warp*/) const {
    return true;
  }

 protected:
  const Params& params_;
  TilePlace place_;

 private:
  static constexpr bool kHasBatches = is_float(Shape::kWType);

  __device__ static uint32_t clusters() { return cuda::ptx::get_sreg_nclusterid_x(); }

  __device__ static bool draws_for_cluster() { return cuda::ptx::get_sreg_cluster_ctarank() == 0; }

  __device__ static bool is_dynamic(const Params& params) {
    return Shape::kDrawsTiles && params.scheduler.tile_counter != nullptr;
  }

  __device__ bool has_neighbour() const {
    const uint32_t weight = Shape::kTakesSiblings ? place_.matrix : 0;
    return (place_.n + 1) * Shape::kOutCols < params_.producer.w_rows[weight];
  }

  // Beyond the last work tile, only the index means anything.
  __device__ TilePlace place_of(uint32_t index) const {
    const SchedulerParams& scheduler = params_.scheduler;
    uint32_t whole = kHasParts ? scheduler.work.tile_of(index) : index;
    if (Shape::kCanFold && scheduler.fold.moves(whole)) [[unlikely]] {
      asm volatile("");
      whole = scheduler.fold.unfolded(whole);
    }
    const TileIndex tile = scheduler.tiles.template at<kHasBatches>(whole);
    TilePlace place{.index = index, .m = tile.m, .n = tile.n, .matrix = tile.batch};
    if constexpr (Shape::kTakesSiblings) {
#pragma unroll
      for (const uint32_t first : scheduler.first_columns) {
        if (tile.n >= first) ++place.matrix, place.n = tile.n - first;
      }
    }
    return place;
  }

  __device__ void take_turn() {
    ++passed_;
    place_.index += clusters();
    if (!done()) place_ = place_of(place_.index);
  }

  __device__ TilePlace receive() {
    const uint32_t entry = passed_ % kQueueSize;
    ptx::mbarrier_wait(&state_.full[entry], passed_++ / kQueueSize % 2);
    return state_.places[entry];
  }

  State& state_;
  uint32_t passed_ = 0;  // tiles that this role has left behind
};

}  // namespace mirgemm::sm90
