// Stream-K: how the tiles of a last, partial wave are cut along K, so that it occupies every SM.
//
// All cuts are at the same places in every tile. Blocks that share an operand then read it at the
// same time, and memory delivers it once. Cutting the wave into equal runs of steps would not do
// that.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/divisor.h"
#include "core/k_split.h"
#include "core/math.h"

namespace mirgemm {

struct StreamK {
  int64_t split_tiles = 0;  // the last ones of the schedule
  int parts = 1;            // of each of them
  int64_t first_steps = 0;  // of its first part, which is the longest; the others share the rest

  // For `tiles` of `steps` K steps each, of which the device works on `wave_tiles` at a time.
  static constexpr StreamK of(int64_t tiles, int64_t wave_tiles, int64_t steps) {
    // About the time to write a part's accumulators, and to read them back.
    constexpr int64_t kWriteSteps = 4;
    constexpr int64_t kReadSteps = 2;

    const int64_t last = tiles % wave_tiles;
    if (last == 0 || steps < 2) return {};
    if (2 * last <= wave_tiles) {
      // Equal parts, for as long as one more saves more steps than it takes to read.
      int64_t parts = 2;
      while (parts < wave_tiles / last && steps / (parts * (parts + 1)) >= kReadSteps) ++parts;
      return {.split_tiles = last,
              .parts = static_cast<int>(parts),
              .first_steps = ceil_div(steps, parts)};
    }
    // Each block that has no tile takes the ends of several, and is done when their owners are.
    const int64_t ends = ceil_div(last, wave_tiles - last);
    const int64_t end_steps = std::max<int64_t>((steps - (ends * kWriteSteps)) / (ends + 1), 1);
    return {.split_tiles = last, .parts = 2, .first_steps = steps - end_steps};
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
        first_steps_(cut.parts > 1 ? static_cast<uint32_t>(cut.first_steps) : steps),
        by_split_tiles_(std::max(split_tiles_, 1U)),
        rest_(steps - first_steps_, std::max(cut.parts - 1, 1)) {}

  [[nodiscard]] MIRGEMM_HD constexpr uint32_t size() const { return count_; }
  [[nodiscard]] MIRGEMM_HD constexpr uint32_t whole_tiles() const { return whole_tiles_; }
  [[nodiscard]] MIRGEMM_HD constexpr uint32_t parts() const { return rest_.parts() + 1; }

  [[nodiscard]] MIRGEMM_HD constexpr uint32_t tile_of(uint32_t index) const {
    return index < whole_tiles_ ? index : (*this)[index].tile;
  }

  [[nodiscard]] MIRGEMM_HD constexpr Item operator[](uint32_t index) const {
    if (index < whole_tiles_) {
      return {
          .tile = index, .part = 0, .steps = {.first = 0, .count = first_steps_ + rest_.steps()}};
    }
    const uint32_t part = (index - whole_tiles_) / by_split_tiles_;
    const uint32_t tile = index - (part * split_tiles_);
    if (part == 0) return {.tile = tile, .part = 0, .steps = {.first = 0, .count = first_steps_}};
    const StepRange steps = rest_[part - 1];
    return {.tile = tile,
            .part = part,
            .steps = {.first = first_steps_ + steps.first, .count = steps.count}};
  }

 private:
  uint32_t count_;
  uint32_t whole_tiles_;
  uint32_t split_tiles_;
  uint32_t first_steps_;
  Divisor by_split_tiles_;
  KSplit rest_;
};

}  // namespace mirgemm
