#include "core/stream_k.h"

#include <algorithm>
#include <initializer_list>
#include <vector>

#include "expect.h"

using mirgemm::StreamK;
using mirgemm::StreamKOrder;

namespace {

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
  const StreamKOrder work(StreamK::of(tiles, wave, steps), tiles, steps);
  std::vector<uint32_t> busy(wave);
  for (uint32_t index = 0; index < work.size(); ++index) {
    *std::ranges::min_element(busy) += work[index].steps.count;
  }
  return std::ranges::max(busy);
}

}  // namespace

int main() {
  for (const uint32_t wave : {1U, 2U, 7U, 66U, 132U}) {
    for (uint32_t tiles = 1; tiles <= 3 * wave; ++tiles) {
      for (const uint32_t steps : {1U, 2U, 3U, 11U, 32U, 148U, 5000U}) {
        covers_each_step_once(StreamK::of(tiles, wave, steps), tiles, wave, steps);
        covers_each_step_once(StreamK::reduced_apart(tiles, wave, steps), tiles, wave, steps);
      }
    }
  }
  // With a long K, no count of tiles loses more than a fifth of a wave.
  for (uint32_t tiles = 1; tiles <= 400; ++tiles) {
    EXPECT(duration(tiles, 132, 1000) <= (tiles * 1000 / 132) + 200);
  }
}
