// How dispatch deals tokens out to GPU threads. Plain C++, so a CPU test can check it.
//
// Every block counts all choices, so there are no more blocks than SMs. Each takes a run of tokens.
// Its warps form teams, and in each round a team holds one token in registers.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/device.h"
#include "core/divisor.h"
#include "quantize/teams.h"

namespace mirgemm::gpu {

struct TokenSplit {
  uint32_t blocks;
  uint32_t block_tokens;  // the last block may have fewer
  uint32_t threads;       // any that follow the last team only help to sort
  uint32_t teams;
  uint32_t team_threads;
  Divisor by_team_threads;
  uint32_t row_packets;
};

// A team holds kPacketsPerThread packets in each thread, if a block is large enough for that.
constexpr TokenSplit split_tokens(int64_t tokens, int64_t cols, const DeviceInfo& device) {
  // A block of this size leaves room on its SM for the product that follows to set up.
  constexpr int64_t kFewestWarps = 8;
  constexpr int64_t kMostWarps = kMostTeamThreads / kWarpThreads;
  const int64_t row_packets = ceil_div(cols, Teams::kPieceSize);
  const int64_t row_warps = ceil_div(row_packets, kWarpThreads);
  const int64_t block_tokens = ceil_div(tokens, device.processors);

  const int64_t needed_warps = std::min(ceil_div(row_warps, kPacketsPerThread), kMostWarps);
  const int64_t teams = std::min(block_tokens, kMostWarps / needed_warps);
  // With few tokens latency counts, so warps that would idle share the packets.
  const int64_t team_warps = std::max(needed_warps, std::min(row_warps, kFewestWarps / teams));
  const auto team_threads = static_cast<uint32_t>(team_warps * kWarpThreads);
  return {
      .blocks = static_cast<uint32_t>(ceil_div(tokens, block_tokens)),
      .block_tokens = static_cast<uint32_t>(block_tokens),
      .threads = static_cast<uint32_t>(std::max(teams * team_warps, kFewestWarps) * kWarpThreads),
      .teams = static_cast<uint32_t>(teams),
      .team_threads = team_threads,
      .by_team_threads = Divisor(team_threads),
      .row_packets = static_cast<uint32_t>(row_packets)};
}

}  // namespace mirgemm::gpu
