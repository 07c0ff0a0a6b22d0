// How quantize and dequantize deal a tensor out to GPU threads. Plain C++, so a CPU test can show
// that each element is visited once.
//
// Each row of a group is cut into packets of 8 elements. A team of threads takes one group, or one
// slice of a group too large for it, and holds it in registers: a few packets for each thread.
#pragma once

#include <bit>
#include <cstdint>

#include "core/device.h"
#include "core/divisor.h"
#include "core/quantization.h"

namespace mirgemm::gpu {

inline constexpr int kPacketsPerThread = 4;
inline constexpr int kMostTeamThreads = 1024;

// Up to 8 elements of one row.
struct Piece {
  int32_t row = 0;
  int32_t col = 0;
  int32_t count = 0;
};

// One thread's share. In the last block's spare teams, every piece is empty.
struct Share {
  int32_t grid_row = 0;
  int32_t grid_col = 0;
  bool leads_team = false;
  bool leads_group = false;
  Piece pieces[kPacketsPerThread];  // NOLINT(*-avoid-c-arrays): std::array is host-only
};

class Teams {
 public:
  // With `whole_groups`, a group is sliced only if no team could hold it.
  constexpr Teams(const Groups& groups, bool whole_groups)
      : groups_(groups),
        grid_cols_(groups.grid_cols()),
        grid_cols_divisor_(grid_cols_),
        row_packets_(ceil_div(groups.block_cols, kPieceSize)) {
    constexpr int kUsualThreads = 256;
    const int64_t wanted = ceil_div(int64_t{groups.block_rows} * row_packets_, kPacketsPerThread);
    if (wanted <= kWarpThreads) {  // several teams in a warp
      team_threads_ = std::bit_ceil(static_cast<uint32_t>(wanted));
      block_threads_ = kUsualThreads;
    } else {  // one team in a block
      const bool fits = wanted <= (whole_groups ? kMostTeamThreads : kUsualThreads);
      team_threads_ = fits ? static_cast<uint32_t>(round_up(wanted, kWarpThreads)) : kUsualThreads;
      block_threads_ = team_threads_;
    }
    team_threads_divisor_ = Divisor(team_threads_);
    block_teams_ = block_threads_ / team_threads_;
    slices_ = ceil_div(wanted, team_threads_);
    teams_ = groups.count() * slices_;
  }

  [[nodiscard]] MIRGEMM_HD constexpr uint32_t team_threads() const { return team_threads_; }
  [[nodiscard]] constexpr int block_threads() const { return static_cast<int>(block_threads_); }
  [[nodiscard]] constexpr int64_t blocks() const { return ceil_div(teams_, block_teams_); }
  [[nodiscard]] constexpr bool slices_groups() const { return slices_ > 1; }

  [[nodiscard]] MIRGEMM_HD constexpr Share share(uint32_t block, uint32_t thread) const {
    Share share;
    const int64_t team = (int64_t{block} * block_teams_) + (thread / team_threads_);
    if (team >= teams_) return share;
    const Division slice = divide(team, slices_);
    const Division cell = divide(slice.quotient, grid_cols_);
    const uint32_t member = thread % team_threads_;
    share.grid_row = static_cast<int32_t>(cell.quotient);
    share.grid_col = static_cast<int32_t>(cell.remainder);
    share.leads_team = member == 0;
    share.leads_group = member == 0 && slice.remainder == 0;

    const Groups::Span rows = groups_.rows_of(share.grid_row);
    const Groups::Span cols = groups_.cols_of(share.grid_col);
    int64_t packet = (slice.remainder * team_threads_ * kPacketsPerThread) + member;
    for (Piece& piece : share.pieces) {
      const Division place = groups_.block_rows == 1 ? Division{.quotient = 0, .remainder = packet}
                                                     : divide(packet, row_packets_);
      const int64_t left = cols.size - (place.remainder * kPieceSize);
      if (place.quotient < rows.size && left > 0) {
        piece = {.row = rows.first + static_cast<int32_t>(place.quotient),
                 .col = cols.first + (static_cast<int32_t>(place.remainder) * kPieceSize),
                 .count = left < kPieceSize ? static_cast<int32_t>(left) : kPieceSize};
      }
      packet += team_threads_;
    }
    return share;
  }

  // Whether each team takes a whole group of whole packets in one row.
  [[nodiscard]] constexpr bool are_plain() const {
    return groups_.block_rows == 1 && slices_ == 1 && groups_.block_cols % kPieceSize == 0 &&
           groups_.cols % kPieceSize == 0 && blocks() * block_teams_ <= INT32_MAX;
  }

  // The same share for such teams. The general one takes more instructions than converting it.
  [[nodiscard]] MIRGEMM_HD constexpr Share plain_share(uint32_t block, uint32_t thread) const {
    const uint32_t place = thread / team_threads_divisor_;
    const uint32_t member = thread - (place * team_threads_);
    const uint32_t team = (block * block_teams_) + place;
    const auto row = static_cast<int32_t>(team / grid_cols_divisor_);
    const bool exists = row < groups_.rows;

    Share share;
    share.grid_row = row;
    share.grid_col = static_cast<int32_t>(team) - (row * grid_cols_);
    share.leads_team = share.leads_group = exists && member == 0;
    const Groups::Span cols = groups_.cols_of(share.grid_col);
    const uint32_t size = exists ? cols.size : 0;
    uint32_t col = member * kPieceSize;
    for (Piece& piece : share.pieces) {
      piece = {.row = row,
               .col = static_cast<int32_t>(cols.first + col),
               .count = col < size ? kPieceSize : 0};
      col += team_threads_ * kPieceSize;
    }
    return share;
  }

  static constexpr int kPieceSize = 8;

 private:
  struct Division {
    int64_t quotient;
    int64_t remainder;
  };

  // Dividing costs a GPU more than quantizing a packet does, and most divisors here are 1.
  static MIRGEMM_HD constexpr Division divide(int64_t value, int64_t divisor) {
    if (divisor == 1) return {.quotient = value, .remainder = 0};
    const auto quotient = static_cast<int64_t>(static_cast<uint64_t>(value) / divisor);
    return {.quotient = quotient, .remainder = value - (quotient * divisor)};
  }

  Groups groups_;
  int32_t grid_cols_;
  Divisor grid_cols_divisor_;
  int32_t row_packets_;
  uint32_t team_threads_ = 0;
  Divisor team_threads_divisor_{1};
  uint32_t block_threads_ = 0;
  uint32_t block_teams_ = 0;
  int64_t slices_ = 0;  // of one group
  int64_t teams_ = 0;
};

}  // namespace mirgemm::gpu
