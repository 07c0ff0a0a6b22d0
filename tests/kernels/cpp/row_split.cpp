#include "quantize/row_split.h"

#include <algorithm>
#include <vector>

#include "expect.h"

using namespace mirgemm;
using namespace mirgemm::gpu;

namespace {

void deals_each_packet_once(const RowSplit& split, RowReduction reduction,
                            const DeviceInfo& device) {
  EXPECT(split.threads <= kMostTeamThreads && split.threads % kWarpThreads == 0);
  EXPECT(reduction == RowReduction::none || split.parts == 1 || split.is_cluster);
  EXPECT(!split.is_cluster || (reduction == RowReduction::amax &&
                               device.resident_clusters.at(split.parts) >= int64_t{split.rows}));

  std::vector<int> visits(size_t{split.rows} * split.row_packets);
  for (uint32_t block = 0; block < split.blocks(); ++block) {
    for (uint32_t thread = 0; thread < split.threads; ++thread) {
      const RowShare share = split.share(block, thread);
      EXPECT(share.part == block % split.parts);
      for (uint32_t i = 0; i < split.thread_packets; ++i) {
        EXPECT(share.packet(i) % kWarpThreads == thread % kWarpThreads);  // groups stay in a warp
        if (share.has(i)) ++visits.at((share.row * split.row_packets) + share.packet(i));
      }
    }
  }
  EXPECT(std::ranges::count(visits, 1) == std::ssize(visits));
}

}  // namespace

int main() {
  for (const DeviceInfo& device : {kH100, kA100}) {
    for (const auto reduction : {RowReduction::none, RowReduction::amax, RowReduction::sums}) {
      for (const int rows : {1, 16, 32, 67, 300}) {
        for (const int cols : {8, 264, 4096, 4104, 8200, 14336, 32768}) {
          deals_each_packet_once(split_rows(rows, cols, kWhole, reduction, device).value(),
                                 reduction, device);
        }
      }
    }
  }
  EXPECT(split_rows(1, 14336, kWhole, RowReduction::amax, kH100)->parts == 8);
  EXPECT(split_rows(32, 4096, 128, RowReduction::sums, kH100)->thread_packets == 1);
  EXPECT(split_rows(2048, 4096, 128, RowReduction::sums, kH100)->threads == 128);
  EXPECT(!split_rows(1, 32776, kWhole, RowReduction::sums, kH100));
  EXPECT(!split_rows(1, 4100, kWhole, RowReduction::none, kH100));
  for (const int block_cols : {4, 16, 48, 129, 512}) {
    EXPECT(!split_rows(1, 4096, block_cols, RowReduction::none, kH100));
  }
}
