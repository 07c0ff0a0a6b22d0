// How quantize deals out activations: groups of whole packets, each within one row. Plain C++, so a
// CPU test can show that each packet is visited once.
//
// A team of threads holds a group in registers, and a block has whole teams. Neighbouring threads
// take neighbouring packets.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <optional>

#include "core/device.h"
#include "core/divisor.h"
#include "core/quantization.h"
#include "quantize/teams.h"

namespace mirgemm::gpu {

// One thread's part of a group.
struct GroupShare {
  uint32_t team;  // in its block
  uint32_t member;
  uint32_t row;  // beyond the last in the last block's spare teams
  uint32_t grid_col;
  uint32_t first_packet;  // of the group, in its row
  uint32_t packets;       // of the group
};

class RowTeams {
 public:
  // Nothing if the groups are of another kind, or do not fit in registers.
  static constexpr std::optional<RowTeams> of(const Groups& groups, const DeviceInfo& device) {
    const bool are_whole = groups.block_cols % kPacket == 0 && groups.cols % kPacket == 0;
    const bool fit = groups.block_cols <= kMostTeamThreads * kPacketsPerThread * kPacket &&
                     groups.count() <= INT32_MAX - kMostTeamThreads;
    if (groups.block_rows != 1 || !are_whole || !fit) return std::nullopt;
    return RowTeams(groups, pace_for(groups, device), device);
  }

  [[nodiscard]] constexpr int thread_packets() const { return pace_.thread_packets; }
  [[nodiscard]] constexpr bool are_spread() const { return pace_.spreads; }
  [[nodiscard]] MIRGEMM_HD constexpr uint32_t team_threads() const { return team_threads_; }
  [[nodiscard]] constexpr int block_threads() const {
    return static_cast<int>(block_teams_ * team_threads_);
  }

  [[nodiscard]] constexpr int64_t blocks(uint32_t rows) const {
    return ceil_div(int64_t{rows} * grid_cols_, block_teams_);
  }

  [[nodiscard]] MIRGEMM_HD constexpr bool has_work(uint32_t block, uint32_t rows) const {
    return block * block_teams_ < rows * grid_cols_;
  }

  [[nodiscard]] MIRGEMM_HD constexpr GroupShare share(uint32_t block, uint32_t thread) const {
    const uint32_t team = thread / by_team_threads_;
    const uint32_t group = (block * block_teams_) + team;
    const uint32_t row = group / by_grid_cols_;
    const uint32_t grid_col = group - (row * grid_cols_);
    const uint32_t first = grid_col * group_packets_;
    return {.team = team,
            .member = thread - (team * team_threads_),
            .row = row,
            .grid_col = grid_col,
            .first_packet = first,
            .packets = std::min(group_packets_, row_packets_ - first)};
  }

 private:
  static constexpr int kPacket = Teams::kPieceSize;
  static constexpr int kUsualThreads = 256;
  static constexpr int kSpreadBlocks = 3;

  struct Pace {
    int thread_packets;
    bool spreads;  // in kSpreadBlocks for each SM, of a kernel that claims all barriers
  };

  // Blocks start while the product before them still runs, and wherever there is room. Beside a
  // lean product that is little, so an SM that it left idle would get five times its share, and
  // then take longest. That counts once the work is more than latency, and until it is several
  // waves.
  static constexpr Pace pace_for(const Groups& groups, const DeviceInfo& device) {
    constexpr int64_t kThreadsBeside = 384;
    constexpr int64_t kSmThreads = 2048;
    constexpr int64_t kMostSpreadPackets = 2304;
    const int64_t sm_packets =
        ceil_div(int64_t{groups.rows} * (groups.cols / kPacket), device.processors);
    const int group_packets = groups.block_cols / kPacket;
    if (sm_packets <= kUsualThreads && group_packets <= kMostTeamThreads) return {1, false};
    if (group_packets > 2 * kUsualThreads) {
      // Such a team is a block. Where they all run at once, larger ones spread more evenly.
      const bool fill_one_wave = sm_packets > kMostSpreadPackets && sm_packets <= 2 * kSmThreads;
      return {fill_one_wave && group_packets <= 2 * kMostTeamThreads ? 2 : kPacketsPerThread,
              false};
    }
    if (!device.runs_sm90 || sm_packets <= kThreadsBeside || sm_packets > kMostSpreadPackets) {
      return {2, false};
    }
    const bool only_four_fit =
        sm_packets > 2 * kThreadsBeside && sm_packets <= kPacketsPerThread * kThreadsBeside;
    return {only_four_fit ? kPacketsPerThread : 2, true};
  }

  constexpr RowTeams(const Groups& groups, Pace pace, const DeviceInfo& device)
      : pace_(pace),
        row_packets_(groups.cols / kPacket),
        group_packets_(groups.block_cols / kPacket),
        grid_cols_(groups.grid_cols()),
        by_grid_cols_(grid_cols_),
        team_threads_(team_size(ceil_div(group_packets_, pace.thread_packets))),
        by_team_threads_(team_threads_) {
    int64_t threads = kUsualThreads;
    if (pace.spreads) {
      const int64_t teams = ceil_div(groups.count(), kSpreadBlocks * device.processors);
      threads = std::min<int64_t>(round_up(teams * team_threads_, kWarpThreads), kMostTeamThreads);
    }
    block_teams_ = std::max(static_cast<uint32_t>(threads) / team_threads_, 1U);
  }

  // A part of a warp, or whole warps.
  static constexpr uint32_t team_size(uint32_t threads) {
    return threads <= kWarpThreads ? std::bit_ceil(threads) : round_up(threads, kWarpThreads);
  }

  Pace pace_;
  uint32_t row_packets_;
  uint32_t group_packets_;
  uint32_t grid_cols_;
  Divisor by_grid_cols_;
  uint32_t team_threads_;
  Divisor by_team_threads_;
  uint32_t block_teams_ = 0;
};

}  // namespace mirgemm::gpu
