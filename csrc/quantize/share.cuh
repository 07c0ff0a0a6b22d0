// Loads a thread's share of a tensor.
#pragma once

#include "cuda/packet.cuh"
#include "quantize/teams.h"

namespace mirgemm::gpu {

static_assert(Teams::kPieceSize == kPacketSize);

// Of a whole packet, in its row.
__device__ inline uint32_t packet_index(const Piece& piece) {
  return static_cast<uint32_t>(piece.col) / kPacketSize;
}

// All loads are in flight together. What a piece lacks is zeros. kPlain promises whole packets in
// aligned rows, which then are the first thing that L2 will evict.
template <bool kPlain, DType kType, int kPackets>
__device__ inline void load_share(Packet<kType> (&packets)[kPackets], const Matrix& matrix,
                                  const Share& share) {
#pragma unroll
  for (int i = 0; i < kPackets; ++i) {
    const Piece& piece = share.pieces[i];
    packets[i] = {};
    if (piece.count == 0) continue;
    if constexpr (kPlain) {
      const auto* row = reinterpret_cast<const Packet<kType>*>(matrix.row_data(piece.row));
      packets[i] = Packet<kType>::template load_whole</*kLastUse=*/true>(row + packet_index(piece));
    } else {
      packets[i] = Packet<kType>::load(matrix, piece.row, piece.col, piece.count);
    }
  }
}

}  // namespace mirgemm::gpu
