// The stream-K tile scheduler: a persistent one whose last tiles may be cut along K, as
// core/stream_k.h describes.
//
// The parts of a tile meet in a workspace in global memory, a warpgroup at a time. Each part writes
// its accumulators there and increments a counter, and whichever comes last adds up all parts and
// finishes the tile. So no block ever waits for another. The parts are added in the order of K,
// whichever came last, so the bits always repeat. One block would be slow to read dozens of parts,
// so the launch may instead leave them to reduce_parts.cu.
#pragma once

#include "ptx/fence.cuh"
#include "sm90/scheduler/persistent.cuh"

namespace mirgemm::sm90 {

template <typename Shape>
class StreamKScheduler : public PersistentScheduler<Shape, /*kHasParts=*/true> {
  using Base = PersistentScheduler<Shape, true>;
  using Accumulators = typename Shape::Accumulators;
  using Base::params_;
  using Base::place_;
  static_assert(Shape::kTilesInFlight == 1);

 public:
  using Base::Base;

  __device__ WorkTile tile() const {
    WorkTile tile = Base::tile();
    if (place_.index >= params_.scheduler.work.whole_tiles()) {
      const StepRange steps = params_.scheduler.work[place_.index].steps;
      tile.k_begin = steps.first;
      tile.k_end = steps.first + steps.count;
    }
    return tile;
  }

  template <bool kIsBankSensitive>
  __device__ bool fix_up(Accumulators& acc, uint32_t warp) const {
    const StreamKOrder& work = params_.scheduler.work;
    if (place_.index < work.whole_tiles()) [[likely]]
      return true;

    const StreamKOrder::Item item = work[place_.index];
    const uint32_t parts = work.parts();
    const uint32_t warpgroup = warp / kWarpgroupWarps;
    const uint32_t block_tile = (item.tile - work.whole_tiles()) * params_.sharing_blocks +
                                cuda::ptx::get_sreg_cluster_ctarank();
    const uint32_t meeting = block_tile * kWarpgroups + warpgroup;
    float4* const first_part = reinterpret_cast<float4*>(params_.scheduler.workspace) +
                               meeting * parts * kPartVectors + threadIdx.x % kWarpgroupThreads;

    if (is_float(Shape::kWType) && params_.scheduler.part_counters == nullptr) {
      write</*kFlip=*/false>(acc, first_part + item.part * kPartVectors);
      return false;
    }

    gpu::Counter& arrivals = params_.scheduler.part_counters[meeting];
    // The first part is the longest. It mostly finds the others there, and need not write its own.
    bool is_last =
        item.part == 0 && ask_leader(warpgroup, [&] { return arrivals.count() + 1 == parts; });
    if (!is_last) {
      write<kIsBankSensitive>(acc, first_part + item.part * kPartVectors);
      if (is_leader()) arrivals.open();
      ptx::sync_warpgroup(warpgroup);
      is_last = ask_leader(warpgroup, [&] {
        ptx::release_to_device();
        return arrivals.increment() + 1 == parts;
      });
      if (!is_last) return false;
    }
    if (is_leader()) arrivals.close();

    // The first two parts have the same sum in either order. Any other reads its own back.
    const bool keeps_own = item.part < 2;
#pragma unroll
    for (float& value : acc) value = keeps_own ? value : 0;
    constexpr int kPartsInFlight = std::max(128 / Shape::kAccumulators, 1);
#pragma unroll kPartsInFlight
    for (uint32_t part = keeps_own ? 1 : 0; part < parts; ++part) {
      add<kIsBankSensitive>(acc,
                            first_part + (part == 1 && item.part == 1 ? 0 : part) * kPartVectors);
    }
    return true;
  }

 private:
  static constexpr int kWarpgroups = Shape::kConsumerWarps / kWarpgroupWarps;
  static constexpr int kThreadVectors = Shape::kAccumulators / 4;
  static constexpr int kPartVectors = kThreadVectors * kWarpgroupThreads;  // of one warpgroup

  __device__ static bool is_leader() { return threadIdx.x % kWarpgroupThreads == 0; }

  // One thread asks whether the other parts have all arrived. If so, the whole warpgroup then sees
  // what they wrote.
  __device__ static bool ask_leader(uint32_t warpgroup, auto have_arrived) {
    const bool answer = is_leader() && have_arrived();
    if (answer) ptx::acquire_from_device();
    return ptx::any_in_warpgroup(warpgroup, answer);
  }

  // Exchanging neighbours avoids a conflict of register banks, as in ClusterReduction.
  template <bool kFlip>
  __device__ static void write(const Accumulators& acc, float4* part) {
#pragma unroll
    for (int i = 0; i < kThreadVectors; ++i) {
      const float* four = acc + 4 * i;
      __stcg(part + i * kWarpgroupThreads,
             {four[kFlip], four[1 ^ kFlip], four[2 ^ kFlip], four[3 ^ kFlip]});
    }
  }

  template <bool kFlip>
  __device__ static void add(Accumulators& acc, const float4* part) {
#pragma unroll
    for (int i = 0; i < kThreadVectors; ++i) {
      const float4 other = __ldcg(part + i * kWarpgroupThreads);
      float* four = acc + 4 * i;
      four[kFlip] += other.x;
      four[1 ^ kFlip] += other.y;
      four[2 ^ kFlip] += other.z;
      four[3 ^ kFlip] += other.w;
    }
  }
};

}  // namespace mirgemm::sm90
