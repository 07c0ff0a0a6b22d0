// A catalogued kernel together with a way to launch it, which is what the planner chooses.
#pragma once

#include <string>

#include "plan/catalogue.h"

namespace mirgemm {

// One way to run a problem.
struct Candidate {
  int kernel_id = 0;  // in kKernels

  // On Hopper, blocks may work in a cluster: a pair whose tiles lie side by side and share the
  // loads of one operand, or up to 8 that split the K of one tile. Both are launch parameters.
  int sharing_blocks = 1;
  int split_k = 1;

  [[nodiscard]] constexpr int cluster() const { return sharing_blocks * split_k; }

  // Its blocks go on from tile to tile, so that no more are launched than there are SMs.
  [[nodiscard]] constexpr bool is_persistent() const {
    return kernel().is_hopper() && split_k == 1;
  }

  // The part of y that a whole cluster makes. A pair differs in wgmma's 64-row operand.
  [[nodiscard]] constexpr Tile cluster_tile() const {
    Tile tile = kernel().tile;
    (kernel().family == Family::sm90_swap_ab ? tile.n : tile.m) *= sharing_blocks;
    return tile;
  }

  // The rows of x and of w that one block loads. A pair shares the other operand.
  [[nodiscard]] constexpr Tile loaded_tile() const {
    Tile tile = kernel().tile;
    (kernel().family == Family::sm90_swap_ab ? tile.m : tile.n) /= sharing_blocks;
    return tile;
  }

  [[nodiscard]] constexpr const Kernel& kernel() const { return kKernels[kernel_id]; }

  // Such as "sm90_128x256_e4m3_e4m3_epilogue_c2" (a pair), "sm90_swap_ab_16x64_bf16_e4m3_k_loop_s3"
  // (K split three ways) or "cpu_avx2_dot".
  [[nodiscard]] std::string name() const;
};

template <typename Visit>
constexpr void for_each_candidate(Visit visit) {
  for (int id = 0; id < static_cast<int>(kKernels.size()); ++id) {
    visit(Candidate{.kernel_id = id});
    if (!kKernels[id].is_hopper()) continue;
    const sm90::Layout layout(kKernels[id]);
    if (layout.can_pair) visit(Candidate{.kernel_id = id, .sharing_blocks = 2});
    if (!layout.can_split) continue;
    for (const int parts : {2, 3, 4, 6, 8}) visit(Candidate{.kernel_id = id, .split_k = parts});
  }
}

const char* name_of(Family family);
const char* name_of(Scaling scaling);
const char* name_of(CpuIsa isa);

}  // namespace mirgemm
