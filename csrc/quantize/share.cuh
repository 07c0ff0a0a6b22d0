// Loads a thread's share of a tensor.
#pragma once

#include "cuda/packet.cuh"
#include "quantize/teams.h"

namespace mirgemm::gpu {

static_assert(Teams::kPieceSize == kPacketSize);

// All loads are in flight together. What a piece lacks is zeros.
template <bool kLastUse = false, DType kType>
__device__ inline void load_share(Packet<kType> (&packets)[kPacketsPerThread], const Matrix& matrix,
                                  const Share& share) {
#pragma unroll
  for (int i = 0; i < kPacketsPerThread; ++i) {
    const Piece& piece = share.pieces[i];
    packets[i] = {};
    if (piece.count == 0) continue;
    packets[i] = Packet<kType>::template load<kLastUse>(matrix, piece.row, piece.col, piece.count);
  }
}

}  // namespace mirgemm::gpu
