#include "experts/token_split.h"

#include "expect.h"

using namespace mirgemm;
using namespace mirgemm::gpu;

int main() {
  for (const DeviceInfo& device : {kH100, kA100}) {
    for (const int64_t tokens : {1, 2, 131, 133, 700, 4096, 100'000}) {
      for (const int64_t cols : {1, 8, 200, 768, 2048, 2880, 7168, 32768, 50'000}) {
        const TokenSplit split = split_tokens(tokens, cols, device);
        EXPECT(split.blocks <= static_cast<uint32_t>(device.processors));
        EXPECT(ceil_div(tokens, split.block_tokens) == split.blocks);  // none is idle
        EXPECT(split.team_threads % kWarpThreads == 0 && split.threads % kWarpThreads == 0);
        EXPECT(split.teams >= 1 && split.teams * split.team_threads <= split.threads);
        EXPECT(split.threads <= kMostTeamThreads);
        EXPECT(cols > 32768 || split.team_threads * kPacketsPerThread >= split.row_packets);
      }
    }
  }
  EXPECT(split_tokens(1, 2048, kH100).team_threads == 256);
  EXPECT(split_tokens(4096, 2048, kH100).teams == 16);
}
