#include "quantize/row_teams.h"

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "expect.h"

using mirgemm::DeviceInfo;
using mirgemm::Groups;
using namespace mirgemm::gpu;

namespace {

Groups runs(int rows, int cols, int block_cols) {
  return {.rows = rows,
          .cols = cols,
          .matrix_rows = rows,
          .block_rows = 1,
          .block_cols = std::min(block_cols, cols)};
}

void deals_each_packet_once_to_its_own_group(const Groups& groups, const RowTeams& teams) {
  const int threads = teams.block_threads();
  EXPECT(threads <= kMostTeamThreads && threads % 32 == 0);
  const uint32_t rows = groups.rows;
  const uint32_t row_packets = groups.cols / 8;
  std::vector<uint8_t> visits(size_t{rows} * row_packets);
  uint32_t block = 0;
  for (; teams.has_work(block, rows); ++block) {
    for (int thread = 0; thread < threads; ++thread) {
      const GroupShare share = teams.share(block, thread);
      EXPECT((share.team * teams.team_threads()) + share.member == static_cast<uint32_t>(thread));
      for (int i = 0; i < teams.thread_packets() && share.row < rows; ++i) {
        const uint32_t within = share.member + (i * teams.team_threads());
        if (within >= share.packets) continue;
        const uint32_t packet = share.first_packet + within;
        EXPECT(packet < row_packets && packet * 8 / groups.block_cols == share.grid_col);
        ++visits.at((share.row * row_packets) + packet);
      }
    }
  }
  EXPECT(block == teams.blocks(rows));
  EXPECT(std::ranges::count(visits, 1) == std::ssize(visits));
}

}  // namespace

int main() {
  DeviceInfo device;
  device.processors = 6;
  std::set<std::pair<int, bool>> paces;
  for (const bool is_hopper : {false, true}) {
    device.runs_sm90 = is_hopper;
    for (const int rows : {1, 7, 30, 55, 100, 301}) {
      for (const int cols : {8, 136, 576, 1536, 4104, 8200, 32768}) {
        for (const int block_cols : {8, 24, 128, 1000, cols}) {
          const Groups groups = runs(rows, cols, block_cols);
          const RowTeams teams = RowTeams::of(groups, device).value();
          deals_each_packet_once_to_its_own_group(groups, teams);
          EXPECT(is_hopper || !teams.are_spread());
          paces.emplace(teams.thread_packets(), teams.are_spread());
        }
      }
    }
  }
  EXPECT(paces.size() == 5);
  EXPECT(!RowTeams::of(runs(2, 32776, 32776), device));
  EXPECT(!RowTeams::of(runs(2, 132, 128), device));
  EXPECT(!RowTeams::of(runs(2, 136, 12), device));
  EXPECT(!RowTeams::of(runs(1 << 30, 16, 8), device));
}
