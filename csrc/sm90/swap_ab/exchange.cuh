// How the blocks of a cluster add up their parts of K, with no workspace and no atomics.
//
// A tile's patches are dealt out to the blocks in turn. Every block sends each patch straight from
// registers to the staging memory of its owner, where a barrier counts the bytes. The owner adds
// them in rank order, so the bits always repeat. A cluster has one tile, so nothing is reused, and
// a block that has its own patches may leave.
#pragma once

#include "ptx/cluster.cuh"
#include "sm90/swap_ab/patch.cuh"

namespace mirgemm::sm90::swap_ab {

template <typename C>
class ClusterReduction {
 public:
  // Patches beyond the last row of x stay out of it.
  __device__ ClusterReduction(const Params& params, SharedMemory<C>& shared, uint32_t warp,
                              WorkTile tile)
      : shared_(shared),
        parts_(params.split.parts()),
        parts_divisor_(params.split.parts_divisor()),
        warp_(warp),
        bands_(min(C::kBands, ceil_div(params.m - tile.row, kFragmentRows))) {}

  __device__ void send(const float (&sums)[C::kAccumulators]) const {
#pragma unroll
    for (int band = 0; band < C::kBands; ++band) {
      if (band > 0 && band >= bands_) break;
      const uint32_t index = band * C::kConsumerWarps + warp_;
      const uint32_t first_slot = index / parts_divisor_ * parts_;
      const Patch patch = Patch::of(sums, band);
      const float* values = patch.values;
#pragma unroll
      for (int half = 0; half < 2; ++half, values += 4) {
        ptx::send_to_peer(index - first_slot, &half_patch(first_slot + rank_, half),
                          {values[kFlip], values[1 ^ kFlip], values[2 ^ kFlip], values[3 ^ kFlip]},
                          &shared_.reduction_full);
      }
    }
  }

  // Calls finish(total, place, a free atom) for this warp's share of the block's patches.
  template <typename Finish>
  __device__ void receive(Finish finish) const {
    namespace cp = cuda::ptx;
    const uint32_t patches = bands_ * C::kConsumerWarps;
    if (warp_ == 0 && ptx::elect_one()) {
      const uint32_t own_patches = (patches + parts_ - 1 - rank_) / parts_divisor_;
      cp::mbarrier_arrive_expect_tx(cp::sem_release, cp::scope_cta, cp::space_shared,
                                    &shared_.reduction_full, own_patches * parts_ * kAtomBytes);
    }
#pragma unroll 1
    for (uint32_t first_slot = warp_ * parts_; first_slot + rank_ < patches;
         first_slot += C::kConsumerWarps * parts_) {
      ptx::mbarrier_wait_for_peers(&shared_.reduction_full, 0);
      const uint32_t index = first_slot + rank_;
      finish(add_up(first_slot), {index / C::kConsumerWarps, index % C::kConsumerWarps},
             atom(first_slot));
    }
  }

 private:
  // A vector fixes the banks of its registers. Neighbours change places in it, so that promotion
  // does not find each sum in the same bank as its partial sum.
  static constexpr int kFlip = C::kPromotes ? 1 : 0;

  __device__ uint8_t* atom(uint32_t slot) const {
    return reinterpret_cast<uint8_t*>(shared_.staging) + slot * kAtomBytes;
  }

  __device__ float4& half_patch(uint32_t slot, int half) const {
    return reinterpret_cast<float4*>(atom(slot))[half * ptx::kWarpSize + ptx::lane_index()];
  }

  __device__ Patch read(uint32_t slot) const {
    const float4 a = half_patch(slot, 0);
    const float4 b = half_patch(slot, 1);
    if (kFlip == 1) return {{a.y, a.x, a.w, a.z, b.y, b.x, b.w, b.z}};
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }

  __device__ Patch add_up(uint32_t first_slot) const {
    Patch total = read(first_slot);
    const auto add = [&](uint32_t part) {
      const Patch patch = read(first_slot + part);
#pragma unroll
      for (int i = 0; i < Patch::kSize; ++i) total.values[i] += patch.values[i];
    };
    add(1);
#pragma unroll 1
    for (uint32_t part = 2; part < parts_; ++part) add(part);
    return total;
  }

  SharedMemory<C>& shared_;
  uint32_t parts_;
  Divisor parts_divisor_;
  uint32_t warp_;
  uint32_t bands_;
  uint32_t rank_ = cuda::ptx::get_sreg_cluster_ctarank();
};

}  // namespace mirgemm::sm90::swap_ab
