#include <set>

#include "expect.h"
#include "plan/shortlist.h"
#include "portable/layout.h"
#include "sm90/layout.h"

using namespace mirgemm;

namespace {

void keeps_the_rules_of_tma_and_wgmma(const Candidate& candidate) {
  constexpr int kLargestBox = 256;
  const Kernel& kernel = candidate.kernel();
  const sm90::Layout& layout = sm90::layout_of(candidate);
  EXPECT(kernel.tile.m <= kLargestBox && kernel.tile.n <= kLargestBox);
  EXPECT(kernel.tile.k * bytes_of(kernel.x) % sm90::kSwizzleBytes == 0);

  // Every tile and wgmma round starts on a swizzle atom. TMA swizzles by address, so a multicast
  // half need only be whole rows.
  EXPECT(kernel.tile.n * kernel.tile.k * bytes_of(kernel.w) % sm90::kAtomBytes == 0);
  EXPECT(layout.geometry.acc_cols % candidate.sharing_blocks == 0);
  EXPECT(layout.geometry.acc_cols % (layout.mainloop.rounds * sm90::kAtomRows) == 0);
  EXPECT(layout.mainloop.rounds == 1 || !layout.geometry.swaps_ab);

  // No scale tile ends within a burst. A warpgroup that passes over a routed tile would miss its
  // turns.
  EXPECT(sm90::kScaleTileSteps % layout.mainloop.burst_steps == 0);
  EXPECT(!layout.mainloop.orders_bursts ||
         (!kernel.is_grouped() && layout.geometry.consumer_warps == 8));

  // Wherever a tile starts, that is one of its offsets, and its segments reach to its end.
  EXPECT(128 % layout.scales.segment_rows == 0);
  for (int col = 0; col < 128 * kernel.tile.n; col += kernel.tile.n) {
    const int offset = col % layout.scales.segment_rows;
    EXPECT(offset * layout.scales.offsets % layout.scales.segment_rows == 0);
    EXPECT(offset + kernel.tile.n <= layout.scales.segments * layout.scales.segment_rows);
  }

  // Consumers hold a stage and wait for the next, so a third is the first to load ahead.
  EXPECT(layout.producer.stages >= 3 &&
         layout.epilogue.staging_atoms >= (layout.geometry.swaps_ab ? 1 : 2));
  EXPECT(kernel.blocks_per_sm * (layout.shared_bytes + sm90::kDriverSharedBytes) <=
         sm90::kSmSharedBytes);
  EXPECT(layout.shared_bytes <= kH100.shared_bytes_per_block);
}

void has_staging_for_its_epilogue(const Candidate& candidate) {
  const Kernel& kernel = candidate.kernel();
  const sm90::Layout& layout = sm90::layout_of(candidate);
  const int atoms = layout.geometry.consumer_warps * layout.epilogue.staging_atoms;
  if (kernel.swaps_ab() && layout.epilogue.has_tma_store)
    EXPECT(atoms * sm90::kAtomBytes >= layout.epilogue.store_rows * kernel.tile.n * 2);
  if (candidate.split_k > 1) {
    const int fragments = layout.geometry.consumer_warps * kernel.tile.m / sm90::kFragmentRows;
    EXPECT(atoms >= round_up(fragments, candidate.split_k));
  }
}

template <int kRowBytes>
void eight_rows_of_a_chunk_lie_in_different_banks() {
  for (uint32_t byte = 0; byte < kRowBytes; byte += 16) {
    std::set<uint32_t> places;
    for (uint32_t row = 8; row < 16; ++row) {
      const uint32_t offset = sm90::swizzled_offset<kRowBytes>(row, byte);
      EXPECT(offset / kRowBytes == row);
      places.insert(offset % 128);
    }
    EXPECT(places.size() == 8);
  }
}

}  // namespace

int main() {
  eight_rows_of_a_chunk_lie_in_different_banks<64>();
  eight_rows_of_a_chunk_lie_in_different_banks<128>();
  constexpr int kLeastSharedBytes = 99 * 1024;  // of sm_86, sm_89 and sm_120
  for (const Candidate& candidate : plan::Shortlist::all().candidates()) {
    const Kernel& kernel = candidate.kernel();
    if (kernel.is_hopper()) {
      keeps_the_rules_of_tma_and_wgmma(candidate);
      has_staging_for_its_epilogue(candidate);
    } else if (kernel.family == Family::portable_mma) {
      EXPECT(portable::mma_shared_bytes(kernel) <= kLeastSharedBytes);
    } else if (kernel.family == Family::portable_stream) {
      EXPECT(portable::stream_shared_bytes(kernel) <= kLeastSharedBytes);
    }
  }
}
