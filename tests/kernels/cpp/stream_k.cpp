#include "core/stream_k.h"

#include <algorithm>
#include <initializer_list>
#include <vector>

#include "expect.h"

using mirgemm::PartTransfer;
using mirgemm::StreamK;
using mirgemm::StreamKOrder;

namespace {

constexpr PartTransfer kTransfer{.write_steps = 6.5, .read_steps = 3};

// A tile's parts come in the order of K, none is empty, and together they cover it.
void covers_each_step_once(const StreamK& cut, uint32_t tiles, uint32_t wave, uint32_t steps) {
  const StreamKOrder work(cut, tiles, steps);
  std::vector<uint32_t> covered(tiles);
  std::vector<uint32_t> parts(tiles);
  for (uint32_t index = 0; index < work.size(); ++index) {
    const StreamKOrder::Item item = work[index];
    EXPECT(item.tile < tiles && item.steps.count > 0);
    EXPECT(item.steps.first == covered[item.tile] && item.part == parts[item.tile]);
    covered[item.tile] += item.steps.count;
    ++parts[item.tile];
  }
  for (uint32_t tile = 0; tile < tiles; ++tile) {
    EXPECT(covered[tile] == steps);
    EXPECT(parts[tile] == (tile < work.whole_tiles() ? 1 : work.parts()));
  }
  // This bounds the workspace.
  EXPECT(cut.split_tiles * cut.parts < 2 * wave);
}

// In K steps, if each block takes the next work tile when it is free.
uint32_t duration(uint32_t tiles, uint32_t wave, uint32_t steps) {
  const StreamKOrder work(StreamK::of(tiles, wave, steps, kTransfer), tiles, steps);
  std::vector<uint32_t> busy(wave);
  for (uint32_t index = 0; index < work.size(); ++index) {
    *std::ranges::min_element(busy) += work[index].steps.count;
  }
  return std::ranges::max(busy);
}

// No other part is still being written when the first is done, but for rounding.
void has_the_others_ready(uint32_t tiles, uint32_t wave, uint32_t steps) {
  const StreamK cut = StreamK::of(tiles, wave, steps, kTransfer);
  const StreamKOrder work(cut, tiles, steps);
  std::vector<double> busy(wave);
  for (uint32_t index = 0; index < work.size(); ++index) {
    const StreamKOrder::Item item = work[index];
    double& end = *std::ranges::min_element(busy);
    end += item.steps.count + (item.part > 0 ? kTransfer.write_steps : 0);
    EXPECT(end <= static_cast<double>(cut.first_steps) + (0.3 * cut.parts) + 1);
  }
}

}  // namespace

int main() {
  for (const uint32_t wave : {1U, 2U, 7U, 66U, 132U}) {
    for (uint32_t tiles = 1; tiles <= 3 * wave; ++tiles) {
      for (const uint32_t steps : {1U, 2U, 3U, 11U, 32U, 148U, 5000U}) {
        for (const PartTransfer transfer :
             {PartTransfer{0.1, 0.1}, kTransfer, PartTransfer{40, 9}}) {
          covers_each_step_once(StreamK::of(tiles, wave, steps, transfer), tiles, wave, steps);
        }
        covers_each_step_once(StreamK::reduced_apart(tiles, wave, steps), tiles, wave, steps);
      }
    }
  }
  // With a long K, no count of tiles loses more than a fifth of a wave.
  for (uint32_t tiles = 1; tiles <= 400; ++tiles) {
    EXPECT(duration(tiles, 132, 1000) <= (tiles * 1000 / 132) + 200);
  }
  // The planner goes by the first part, so no block may have much more than that to do.
  for (const uint32_t steps : {2U, 11U, 32U, 148U}) {
    for (uint32_t tiles = 1; tiles <= 128; ++tiles) {
      const int64_t first = StreamK::of(tiles, 132, steps, kTransfer).first_steps;
      EXPECT(duration(tiles, 132, steps) <= first + 2);
    }
  }
  // The 20 blocks that two parts each would leave idle take a share too.
  EXPECT(duration(56, 132, 1000) < 450);
  for (uint32_t tiles = 1; tiles <= 120; ++tiles) has_the_others_ready(tiles, 132, 1000);
}
