#include "core/tile_schedule.h"

#include <algorithm>
#include <set>
#include <vector>

#include "expect.h"

using mirgemm::Fold;
using mirgemm::TileIndex;
using mirgemm::TileOrder;
using mirgemm::TileSchedule;

namespace {

void visits_each_tile_once(int64_t m, int64_t n, int tile_m, int tile_n, int batches = 1) {
  const TileSchedule schedule = TileSchedule::cover(m, n, tile_m, tile_n, batches);
  const TileOrder tiles(schedule);
  const TileOrder<uint32_t> plain_tiles(schedule);
  EXPECT(int64_t{schedule.tiles_m} * tile_m >= m && (schedule.tiles_m - int64_t{1}) * tile_m < m);
  EXPECT(int64_t{schedule.tiles_n} * tile_n >= n && (schedule.tiles_n - int64_t{1}) * tile_n < n);
  std::vector<uint8_t> visits(tiles.size());
  for (uint32_t index = 0; index < tiles.size(); ++index) {
    const TileIndex tile = tiles[index];
    EXPECT(tile.m < schedule.tiles_m && tile.n < schedule.tiles_n && tile.batch < schedule.batches);
    const TileIndex plain = plain_tiles[index];
    EXPECT(plain.m == tile.m && plain.n == tile.n && plain.batch == tile.batch);
    ++visits[(((tile.batch * schedule.tiles_m) + tile.m) * schedule.tiles_n) + tile.n];
  }
  EXPECT(std::ranges::count(visits, 1) == std::ssize(visits));
}

void a_fold_leaves_out_every_other_place_of_the_last_row(int64_t m, int64_t n) {
  TileSchedule schedule = TileSchedule::cover(m, n, 256, 176);
  schedule.is_folded = true;
  const TileOrder tiles(schedule);
  const Fold fold(schedule);
  std::vector<uint8_t> visits(tiles.size());
  for (uint32_t index = 0; index < schedule.count(); ++index) {
    const TileIndex tile = tiles[fold.moves(index) ? fold.unfolded(index) : index];
    ++visits.at((tile.m * schedule.tiles_n) + tile.n);
    EXPECT(fold.is_at(tile.m) == (tile.m + 1 == schedule.tiles_m));
    if (fold.is_at(tile.m) && tile.n + 1 < schedule.tiles_n) {
      EXPECT(tile.n % 2 == 0);
      ++visits.at((tile.m * schedule.tiles_n) + tile.n + 1);
    }
  }
  EXPECT(std::ranges::count(visits, 1) == std::ssize(visits));
}

void a_wave_shares_its_operands() {
  constexpr uint32_t kWave = 128;
  const TileOrder tiles(TileSchedule::cover(16384, 16384, 128, 256));
  for (uint32_t first = 0; first < tiles.size(); first += kWave) {
    std::set<uint32_t> rows;
    std::set<uint32_t> cols;
    for (uint32_t index = first; index < first + kWave; ++index) {
      rows.insert(tiles[index].m);
      cols.insert(tiles[index].n);
    }
    EXPECT(rows.size() == 16 && cols.size() == 8);
  }
}

void a_raster_group_starts_where_the_last_one_ended() {
  const TileSchedule schedule = TileSchedule::cover(6000, 5000, 128, 192);
  const TileOrder tiles(schedule);
  const uint32_t group = schedule.raster_height * schedule.tiles_n;
  EXPECT(group < tiles.size());
  for (uint32_t first = group; first < tiles.size(); first += group) {
    EXPECT(tiles[first].n == tiles[first - 1].n);
  }
}

}  // namespace

int main() {
  for (const int64_t m : {1, 127, 128, 129, 777, 2048, 2049, 4100, 6145, 40001}) {
    for (const int64_t n : {1, 64, 2112, 50257}) {
      for (const int tile_m : {16, 64, 128, 256}) visits_each_tile_once(m, n, tile_m, 176);
      visits_each_tile_once(m, n, 128, 64, /*batches=*/3);
      a_fold_leaves_out_every_other_place_of_the_last_row(m, n);
    }
  }
  visits_each_tile_once(INT32_MAX, 1, 256, 64);
  visits_each_tile_once(1, INT32_MAX, 128, 256);
  a_wave_shares_its_operands();
  a_raster_group_starts_where_the_last_one_ended();
}
