// Stream-K: how the tiles of a last, partial wave are cut along K, so that it occupies every SM.
//
// All cuts are at the same places in every tile. Blocks that share an operand then read it at the
// same time, and memory delivers it once. Cutting the wave into equal runs of steps would not do
// that.
//
// A tile's first part is the longest, so that the others are in memory when its block needs them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>

#include "core/divisor.h"
#include "core/k_split.h"
#include "core/math.h"

namespace mirgemm {

// How long a part's accumulators take to pass from one block to another, in K steps.
struct PartTransfer {
  double write_steps;  // until other blocks can know that they are there
  double read_steps;
};

struct StreamK {
  int64_t split_tiles = 0;  // the last ones of the schedule
  int parts = 1;            // of each of them
  int64_t first_steps = 0;  // of its first part, which is the longest
  int64_t end_steps = 0;    // of its last part, if that is a short end; the others share the rest

  // For `tiles` of `steps` K steps each, of which the device works on `wave_tiles` at a time.
  static constexpr StreamK of(int64_t tiles, int64_t wave_tiles, int64_t steps,
                              PartTransfer transfer) {
    const int64_t last = tiles % wave_tiles;
    if (last == 0 || steps < 2) return {};
    // Where K is too short for any cut to pay.
    StreamK best{.split_tiles = last, .parts = 2, .first_steps = steps - 1};
    double shortest = std::numeric_limits<double>::max();
    // The search ends once more blocks for a tile have stopped paying.
    for (int64_t blocks = 1; blocks <= std::min<int64_t>(wave_tiles / last, best.parts + 1);
         ++blocks) {
      const int64_t spare = wave_tiles - (blocks * last);
      for (const int64_t ends : {int64_t{0}, spare > 0 ? ceil_div(last, spare) : 0}) {
        const std::optional<StreamK> cut = staggered(last, steps, blocks, ends, transfer);
        if (!cut) continue;
        const double length =
            static_cast<double>(cut->first_steps) + ((cut->parts - 1) * transfer.read_steps);
        if (length < shortest) best = *cut, shortest = length;
      }
    }
    return best;
  }

  // The same if a second kernel adds up the parts. All SMs share that work, so a tile may have as
  // many parts as there is room for.
  static constexpr StreamK reduced_apart(int64_t tiles, int64_t wave_tiles, int64_t steps) {
    constexpr int64_t kLeastSteps = 4;
    const int64_t last = tiles % wave_tiles;
    const int64_t parts = last == 0 ? 0 : std::min(wave_tiles / last, steps / kLeastSteps);
    if (parts < 2) return {};
    const int64_t first_steps = ceil_div(steps, parts);
    return {.split_tiles = last,
            .parts = static_cast<int>(ceil_div(steps, first_steps)),
            .first_steps = first_steps};
  }

  // The work tiles that `tiles` become.
  [[nodiscard]] constexpr int64_t count(int64_t tiles) const {
    return tiles + (split_tiles * (parts - 1));
  }

 private:
  // Each tile has `blocks` to itself, and each spare block takes the short `ends` of so many tiles.
  // All of those have been written just as the first part is done. Nothing if K is too short.
  static constexpr std::optional<StreamK> staggered(int64_t tiles, int64_t steps, int64_t blocks,
                                                    int64_t ends, PartTransfer transfer) {
    const auto parts = static_cast<int>(blocks + (ends > 0 ? 1 : 0));
    const double write = transfer.write_steps;
    int64_t end = 0;
    if (ends > 0) {
      const double all = static_cast<double>(steps) + ((parts - 1) * write);
      end = static_cast<int64_t>((all / static_cast<double>((blocks * ends) + 1)) - write);
      if (end < 1) return std::nullopt;
    }
    // Rounded mostly down, as a part that is late costs more than one that is early.
    constexpr double kRounding = 0.3;
    const auto middle = static_cast<int64_t>(
        ((static_cast<double>(steps - end) - write) / static_cast<double>(blocks)) + kRounding);
    const int64_t first = steps - end - ((blocks - 1) * middle);
    if (parts < 2 || middle < 1 || first < middle) return std::nullopt;
    return StreamK{.split_tiles = tiles,
                   .parts = parts,
                   .first_steps = first,
                   .end_steps = blocks > 1 ? end : 0};
  }
};

// Finds the work tiles by their index: whole tiles first, then the first part of every split tile,
// then the second, and so on. Taken in that order, the longest come first.
class StreamKOrder {
 public:
  struct Item {
    uint32_t tile;  // in the schedule
    uint32_t part;
    StepRange steps;
  };

  constexpr StreamKOrder(const StreamK& cut, uint32_t tiles, uint32_t steps)
      : count_(static_cast<uint32_t>(cut.count(tiles))),
        whole_tiles_(tiles - static_cast<uint32_t>(cut.split_tiles)),
        split_tiles_(static_cast<uint32_t>(cut.split_tiles)),
        parts_(cut.parts),
        first_steps_(cut.parts > 1 ? static_cast<uint32_t>(cut.first_steps) : steps),
        end_steps_(static_cast<uint32_t>(cut.end_steps)),
        by_split_tiles_(std::max(split_tiles_, 1U)),
        middle_(steps - first_steps_ - end_steps_,
                std::max(cut.parts - (end_steps_ > 0 ? 2 : 1), 1)) {}

  [[nodiscard]] MIRGEMM_HD constexpr uint32_t size() const { return count_; }
  [[nodiscard]] MIRGEMM_HD constexpr uint32_t whole_tiles() const { return whole_tiles_; }
  [[nodiscard]] MIRGEMM_HD constexpr uint32_t parts() const { return parts_; }

  [[nodiscard]] MIRGEMM_HD constexpr uint32_t tile_of(uint32_t index) const {
    return index < whole_tiles_ ? index : (*this)[index].tile;
  }

  [[nodiscard]] MIRGEMM_HD constexpr Item operator[](uint32_t index) const {
    if (index < whole_tiles_) {
      return {.tile = index,
              .part = 0,
              .steps = {.first = 0, .count = first_steps_ + middle_.steps() + end_steps_}};
    }
    const uint32_t part = (index - whole_tiles_) / by_split_tiles_;
    const uint32_t tile = index - (part * split_tiles_);
    if (part == 0) return {.tile = tile, .part = 0, .steps = {.first = 0, .count = first_steps_}};
    const StepRange steps = middle_[part - 1];
    return {.tile = tile,
            .part = part,
            .steps = {.first = first_steps_ + steps.first,
                      .count = part > middle_.parts() ? end_steps_ : steps.count}};
  }

 private:
  uint32_t count_;
  uint32_t whole_tiles_;
  uint32_t split_tiles_;
  uint32_t parts_;
  uint32_t first_steps_;
  uint32_t end_steps_;
  Divisor by_split_tiles_;
  KSplit middle_;
};

}  // namespace mirgemm
