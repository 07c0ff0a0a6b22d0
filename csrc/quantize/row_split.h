// How the fused kernels deal rows out to GPU threads, which hold them in registers. Plain C++, so
// a CPU test can show that each packet is visited once.
//
// A row is cut into parts, one for each block. Neighbouring threads take neighbouring packets.
#pragma once

#include <bit>
#include <cstdint>
#include <optional>

#include "core/device.h"
#include "core/divisor.h"
#include "core/operand.h"
#include "quantize/teams.h"

namespace mirgemm::gpu {

// One thread's packets.
struct RowShare {
  uint32_t row;
  uint32_t part;
  uint32_t first_packet;
  uint32_t packet_stride;
  uint32_t row_packets;

  [[nodiscard]] MIRGEMM_HD constexpr uint32_t packet(int i) const {
    return first_packet + (i * packet_stride);
  }
  [[nodiscard]] MIRGEMM_HD constexpr bool has(int i) const { return packet(i) < row_packets; }
};

// What all threads of a row must find out together.
enum class RowReduction : uint8_t {
  none,
  amax,  // within a cluster
  sums,  // within a block, as a norm would pay for a cluster's latency two or three times
};

struct RowSplit {
  uint32_t rows;
  uint32_t row_packets;
  uint32_t group_lanes;  // that share a computed scale, or 0 if the whole row shares one
  uint32_t parts;
  bool is_cluster;          // the parts of a row
  uint32_t thread_packets;  // 1 or kPacketsPerThread
  uint32_t threads;
  Divisor parts_divisor;

  [[nodiscard]] constexpr int64_t blocks() const { return int64_t{rows} * parts; }

  [[nodiscard]] MIRGEMM_HD constexpr RowShare share(uint32_t block, uint32_t thread) const {
    const uint32_t row = block / parts_divisor;
    const uint32_t part = block - (row * parts);
    return {.row = row,
            .part = part,
            .first_packet = (part * threads * thread_packets) + thread,
            .packet_stride = threads,
            .row_packets = row_packets};
  }
};

// One SM needs a microsecond for the exponentials of a row of 14336, so few long rows are spread
// over clusters. Only as many as run at once, and not for rows that are done sooner than a cluster
// could meet.
constexpr int64_t cluster_size_for(int64_t rows, int64_t row_packets, const DeviceInfo& device) {
  constexpr int64_t kMostPacketsAlone = 512;
  if (row_packets <= kMostPacketsAlone) return 1;
  int size = kLargestCluster;
  while (size > 1 && device.resident_clusters.at(size) < rows) --size;
  return size;
}

// Whether the threads that would share a scale are a whole row's, or else 4, 8, 16 or 32.
constexpr bool lanes_can_share(int32_t block_cols) {
  const uint32_t lanes = block_cols / Teams::kPieceSize;
  return block_cols == kWhole ||
         (block_cols % Teams::kPieceSize == 0 && std::has_single_bit(lanes) &&
          lanes >= kPacketsPerThread && lanes <= kWarpThreads);
}

// Nothing if rows are not whole packets or do not fit in registers, or if lanes cannot share
// scales.
constexpr std::optional<RowSplit> split_rows(int64_t rows, int64_t cols, int32_t block_cols,
                                             RowReduction reduction, const DeviceInfo& device) {
  constexpr int kSize = Teams::kPieceSize;
  constexpr int64_t kUsualThreads = 128;
  const uint32_t group_lanes = block_cols == kWhole ? 0 : block_cols / kSize;
  if (cols % kSize != 0 || !lanes_can_share(block_cols)) return std::nullopt;

  // While the GPU has a thread for each packet, latency counts. Beyond that, bytes in flight do.
  const int64_t row_packets = cols / kSize;
  const bool is_small = rows * row_packets <= int64_t{device.processors} * kMostTeamThreads;
  int64_t thread_packets = is_small ? 1 : kPacketsPerThread;
  int64_t parts = 1;
  if (reduction == RowReduction::none) {
    parts = ceil_div(row_packets, kUsualThreads * thread_packets);
  } else if (reduction == RowReduction::amax) {
    parts = cluster_size_for(rows, row_packets, device);
  }
  if (row_packets > parts * kMostTeamThreads) thread_packets = kPacketsPerThread;
  const int64_t threads = round_up(ceil_div(row_packets, parts * thread_packets), kWarpThreads);
  if (threads > kMostTeamThreads || rows * parts > INT32_MAX) return std::nullopt;
  return RowSplit{.rows = static_cast<uint32_t>(rows),
                  .row_packets = static_cast<uint32_t>(row_packets),
                  .group_lanes = group_lanes,
                  .parts = static_cast<uint32_t>(parts),
                  .is_cluster = reduction == RowReduction::amax && parts > 1,
                  .thread_packets = static_cast<uint32_t>(thread_packets),
                  .threads = static_cast<uint32_t>(threads),
                  .parts_divisor = Divisor(static_cast<uint32_t>(parts))};
}

}  // namespace mirgemm::gpu
