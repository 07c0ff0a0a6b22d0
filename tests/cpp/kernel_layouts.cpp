#include "expect.h"
#include "plan/catalogue.h"
#include "portable/layout.h"
#include "sm90/layout.h"

using namespace mirgemm;

namespace {

void keeps_the_rules_of_tma_and_wgmma(const Kernel& kernel, int cluster) {
  constexpr int kLargestBox = 256;
  const sm90::Layout layout(kernel);
  EXPECT(kernel.tile.m <= kLargestBox && kernel.tile.n <= kLargestBox);
  EXPECT(kernel.tile.k == sm90::kSwizzleBytes);

  // Every tile, multicast half and wgmma round starts on a swizzle atom.
  EXPECT(layout.stage_bytes % sm90::kAtomBytes == 0);
  EXPECT(kernel.tile.n % (cluster * sm90::kAtomRows) == 0);
  EXPECT(layout.round_cols % sm90::kAtomRows == 0);
  EXPECT(layout.rounds * layout.round_cols == kernel.tile.n);

  // No segment straddles a 128-row block, wherever its tile starts.
  for (int col = 0; col < 128 * kernel.tile.n; col += layout.segment_cols) {
    EXPECT(col / 128 == (col + layout.segment_cols - 1) / 128);
  }
  EXPECT(layout.segments * layout.segment_cols == kernel.tile.n);

  EXPECT(kernel.stages >= 4 && layout.staging_atoms >= 2);
  EXPECT(layout.shared_bytes <= kH100.shared_bytes_per_block);
}

}  // namespace

int main() {
  constexpr int kLeastSharedBytes = 99 * 1024;  // of sm_86, sm_89 and sm_120
  for_each_candidate([](const Candidate& candidate) {
    const Kernel& kernel = candidate.kernel();
    if (kernel.family == Family::sm90) {
      keeps_the_rules_of_tma_and_wgmma(kernel, candidate.cluster);
    } else if (kernel.family == Family::portable_mma) {
      EXPECT(portable::mma_shared_bytes(kernel) <= kLeastSharedBytes);
    } else if (kernel.family == Family::portable_stream) {
      EXPECT(portable::stream_shared_bytes(kernel) <= kLeastSharedBytes);
    }
  });
}
