#include "quantize/teams.h"

#include <algorithm>
#include <vector>

#include "expect.h"

using mirgemm::Groups;
using namespace mirgemm::gpu;

namespace {

void expect_alike(const Share& plain, const Share& general) {
  EXPECT(plain.leads_team == general.leads_team && plain.leads_group == general.leads_group);
  EXPECT(!general.leads_group ||
         (plain.grid_row == general.grid_row && plain.grid_col == general.grid_col));
  for (int i = 0; i < kPacketsPerThread; ++i) {
    const Piece& a = plain.pieces[i];
    const Piece& b = general.pieces[i];
    EXPECT(a.count == b.count && (b.count == 0 || (a.row == b.row && a.col == b.col)));
  }
}

void deals_each_element_once_to_its_own_group(const Groups& groups, bool whole_groups) {
  const Teams teams(groups, whole_groups);
  EXPECT(teams.block_threads() <= kMostTeamThreads && teams.block_threads() % 32 == 0);
  EXPECT(teams.block_threads() % teams.team_threads() == 0);

  std::vector<int> visits(size_t{1} * groups.rows * groups.cols);
  std::vector<int> leaders(groups.count());
  for (uint32_t block = 0; block < teams.blocks(); ++block) {
    for (int thread = 0; thread < teams.block_threads(); ++thread) {
      const Share share = teams.share(block, thread);
      if (teams.are_plain()) expect_alike(teams.plain_share(block, thread), share);
      if (share.leads_group) ++leaders.at((share.grid_row * groups.grid_cols()) + share.grid_col);
      for (const Piece& piece : share.pieces) {
        for (int col = piece.col; col < piece.col + piece.count; ++col) {
          const int matrix = piece.row / groups.matrix_rows;
          const int block_row = piece.row % groups.matrix_rows / groups.block_rows;
          EXPECT(col < groups.cols && share.grid_col == col / groups.block_cols);
          EXPECT(share.grid_row == (matrix * groups.grid_rows_per_matrix()) + block_row);
          ++visits.at((piece.row * groups.cols) + col);
        }
      }
    }
  }
  EXPECT(std::ranges::count(visits, 1) == std::ssize(visits));
  EXPECT(std::ranges::count(leaders, 1) == std::ssize(leaders));
}

Groups stack(int matrices, int rows, int cols, int block_rows, int block_cols) {
  return {.rows = matrices * rows,
          .cols = cols,
          .matrix_rows = rows,
          .block_rows = std::min(block_rows, rows),
          .block_cols = std::min(block_cols, cols)};
}

}  // namespace

int main() {
  for (const bool whole_groups : {false, true}) {
    for (const int block_rows : {1, 3, 128, 1000}) {
      for (const int block_cols : {1, 5, 32, 128, 1000}) {
        for (const int cols : {300, 304}) {
          deals_each_element_once_to_its_own_group(stack(2, 131, cols, block_rows, block_cols),
                                                   whole_groups);
        }
      }
    }
    for (const int cols : {1024, 1025, 7168, 32768, 32769, 70001}) {
      deals_each_element_once_to_its_own_group(stack(1, 3, cols, 1, cols), whole_groups);
    }
  }
  EXPECT(!Teams(stack(1, 256, 256, 128, 128), true).slices_groups());
  EXPECT(!Teams(stack(1, 2, 32768, 1, 32768), true).slices_groups());
  EXPECT(Teams(stack(1, 2, 32769, 1, 32769), true).slices_groups());
  EXPECT(Teams(stack(2, 131, 304, 1, 128), true).are_plain());
  EXPECT(Teams(stack(1, 3, 7168, 1, 7168), true).are_plain());
  EXPECT(!Teams(stack(1, 1 << 30, 16, 1, 8), true).are_plain());
}
