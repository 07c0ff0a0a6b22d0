// A catalogued kernel together with a way to launch it, which is what the planner chooses.
#pragma once

#include "config/catalogue.h"

namespace mirgemm {

class Backend;

struct Candidate {
  const Backend* backend = nullptr;  // that offers it
  int kernel_id = 0;                 // in kKernels

  // On Hopper, blocks may work in a cluster: a pair whose tiles lie side by side and multicast the
  // operand that they share, or up to 8 that split the K of one tile. Both are launch parameters.
  // What is said of pairs here does not hold in the last row of a folded TileSchedule.
  int sharing_blocks = 1;
  int split_k = 1;
  bool is_stream_k = false;    // the tiles of the last wave are cut along K
  bool reduces_apart = false;  // and a second kernel adds up their parts

  [[nodiscard]] constexpr const Kernel& kernel() const { return kKernels[kernel_id]; }

  [[nodiscard]] constexpr int cluster() const { return sharing_blocks * split_k; }

  // The part of y that a whole cluster makes. The blocks of a pair differ in wgmma's operand A.
  [[nodiscard]] constexpr Tile cluster_tile() const {
    Tile tile = kernel().tile;
    tile.n = kernel().out_cols();
    (kernel().swaps_ab() ? tile.n : tile.m) *= sharing_blocks;
    return tile;
  }

  // The rows of x and of w that one block loads. Each block of a pair loads half of operand B.
  [[nodiscard]] constexpr Tile loaded_tile() const {
    Tile tile = kernel().tile;
    (kernel().swaps_ab() ? tile.m : tile.n) /= sharing_blocks;
    return tile;
  }
};

}  // namespace mirgemm
