// Cluster split-K reduction: how the blocks of a cluster add up their parts of K, with no workspace
// and no atomics.
//
// A tile's fragments are dealt out to the blocks in turn. Every block sends each fragment straight
// from registers to the staging memory of its owner, where an mbarrier counts the bytes. The owner
// adds them in rank order, so the bits always repeat. A cluster has only one tile, so no memory is
// used twice, and a block may leave as soon as it has finished its own fragments.
#pragma once

#include "ptx/cluster.cuh"
#include "sm90/epilogue/fragment.cuh"

namespace mirgemm::sm90 {

template <typename Shape, bool kIsBankSensitive>
class ClusterReduction {
  using Fragment = OutputFragment<Shape>;
  static_assert(sizeof(Fragment) * ptx::kWarpSize == kAtomBytes);

 public:
  // Fragments beyond the last row of x are left out.
  __device__ ClusterReduction(const Params& params, uint8_t* staging, uint64_t* full, uint32_t warp,
                              const OutputTile& tile)
      : staging_(staging),
        full_(full),
        parts_(params.scheduler.split.parts()),
        parts_divisor_(params.scheduler.split.parts_divisor()),
        warp_(warp),
        fragments_down_(min(Fragment::kDown, ceil_div(params.m - tile.row, kFragmentRows))) {}

  __device__ void send(const typename Shape::Accumulators& acc) const {
#pragma unroll
    for (int down = 0; down < Fragment::kDown; ++down) {
      if (down > 0 && down >= fragments_down_) break;
      const uint32_t index = down * Shape::kConsumerWarps + warp_;
      const uint32_t first_atom = index / parts_divisor_ * parts_;
      const Fragment fragment = Fragment::of(acc, down);
      const float* values = fragment.values;
#pragma unroll
      for (int half = 0; half < 2; ++half, values += 4) {
        ptx::send_to_peer(index - first_atom, &half_fragment(first_atom + rank_, half),
                          {values[kFlip], values[1 ^ kFlip], values[2 ^ kFlip], values[3 ^ kFlip]},
                          full_);
      }
    }
  }

  // Calls finish(total, place, a free atom) for this warp's share of the block's fragments.
  template <typename Finish>
  __device__ void receive(Finish finish) const {
    namespace cp = cuda::ptx;
    const uint32_t fragments = fragments_down_ * Shape::kConsumerWarps;
    if (warp_ == 0 && ptx::elect_one()) {
      const uint32_t own_fragments = (fragments + parts_ - 1 - rank_) / parts_divisor_;
      cp::mbarrier_arrive_expect_tx(cp::sem_release, cp::scope_cta, cp::space_shared, full_,
                                    own_fragments * parts_ * kAtomBytes);
    }
#pragma unroll 1
    for (uint32_t first_atom = warp_ * parts_; first_atom + rank_ < fragments;
         first_atom += Shape::kConsumerWarps * parts_) {
      ptx::mbarrier_wait_for_peers(full_, 0);
      const uint32_t index = first_atom + rank_;
      finish(add_up(first_atom), {index / Shape::kConsumerWarps, index % Shape::kConsumerWarps},
             atom(first_atom));
    }
  }

 private:
  // A vector store fixes the banks of its registers. Sending neighbours in exchanged order puts
  // each accumulator in the other bank than its partial accumulator, which spares promotion a
  // conflict.
  static constexpr int kFlip = kIsBankSensitive ? 1 : 0;

  __device__ uint8_t* atom(uint32_t index) const { return staging_ + index * kAtomBytes; }

  __device__ float4& half_fragment(uint32_t atom_index, int half) const {
    return reinterpret_cast<float4*>(atom(atom_index))[half * ptx::kWarpSize + ptx::lane_index()];
  }

  __device__ Fragment read(uint32_t atom_index) const {
    const float4 a = half_fragment(atom_index, 0);
    const float4 b = half_fragment(atom_index, 1);
    if (kFlip == 1) return {{a.y, a.x, a.w, a.z, b.y, b.x, b.w, b.z}};
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }

  __device__ Fragment add_up(uint32_t first_atom) const {
    Fragment total = read(first_atom);
    const auto add = [&](uint32_t part) {
      const Fragment fragment = read(first_atom + part);
#pragma unroll
      for (int i = 0; i < Fragment::kSize; ++i) total.values[i] += fragment.values[i];
    };
    add(1);
#pragma unroll 1
    for (uint32_t part = 2; part < parts_; ++part) add(part);
    return total;
  }

  uint8_t* staging_;
  uint64_t* full_;
  uint32_t parts_;
  Divisor parts_divisor_;
  uint32_t warp_;
  uint32_t fragments_down_;
  uint32_t rank_ = cuda::ptx::get_sreg_cluster_ctarank();
};

}  // namespace mirgemm::sm90
