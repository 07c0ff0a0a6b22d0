// How the aligner warps load rows of w that are not made of aligned words.
//
// The aligned vectors that hold a row's K step are copied into the stage as they are, and the one
// that does not fit beside it. Some steps later they have arrived, and are shifted in place. A
// thread's rows are a multiple of 16 apart, so one shift serves them all.
#pragma once

#include "cuda/packet.cuh"
#include "ptx/load.cuh"
#include "sm90/tile_walk.cuh"
#include "sm90/unaligned/row_lanes.cuh"

namespace mirgemm::sm90::unaligned {

template <typename C>
class Shifter {
 public:
  __device__ Shifter(const Params& params, SharedMemory<C>& shared, uint32_t thread)
      : params_(params),
        shared_(shared),
        lanes_(thread),
        shift_(misalignment(params.w.row_data(lanes_.first_row))) {}

  __device__ void run(PipelineState<C::kStages>& ring) {
    const StepRange steps = own_steps<C>(params_);
    PipelineState arrivals(shared_.stage_ring);
    uint32_t under_way = 0;
    for (TileScheduler<C> walk(params_, shared_); !walk.done(); walk.next()) {
      const uint32_t top = walk.origin().col + lanes_.first_row;
      const uint32_t passes = min(Lanes::passes(top, params_.n), Lanes::kPasses);
      const uint8_t* source = params_.w.row_data(top) + steps.first * C::kTileK - shift_;
#pragma unroll 1
      for (uint32_t step = steps.first; step < steps.first + steps.count; ++step) {
        const uint32_t left = params_.k - step * C::kTileK;
        ring.producer_acquire();
        const auto bytes_at = [&](uint32_t byte) {
          return min(left + shift_ - min(left + shift_, byte), kVectorBytes);
        };
        if (left >= C::kTileK + kVectorBytes) {
          copy(source, passes, ring.slot(), [](uint32_t) { return kVectorBytes; });
        } else if (source + (C::kTileN * params_.w.row_stride + C::kTileK + kVectorBytes) <=
                   end()) {
          copy(source, passes, ring.slot(), bytes_at);
        } else {
          copy_near_end(source, passes, ring.slot(), bytes_at);
        }
        ptx::cp_async_commit();
        ring.advance();
        source += C::kTileK;
        under_way < kLead ? void(++under_way) : finish(arrivals);
      }
    }
#pragma unroll 1
    for (uint32_t step = 0; step < kLead; ++step) {
      ptx::cp_async_commit();
      if (step + under_way >= kLead) finish(arrivals);
    }
  }

 private:
  using Lanes = RowLanes<C, uint4>;
  static_assert(Lanes::kPasses <= Lanes::kLanes);

  // Steps between a copy and its shift. Consumers may hold two stages while they wait for a third.
  static constexpr int kLead = C::kStages - 3;
  static_assert(kLead > 0);

  // The 16 bytes of two vectors that start `shift_ % 4` bytes into word kWord.
  template <int kWord>
  __device__ uint4 shifted(const uint4 (&pair)[2]) const {
    const uint32_t words[]{pair[0].x, pair[0].y, pair[0].z, pair[0].w,
                           pair[1].x, pair[1].y, pair[1].z, pair[1].w};
    const auto word = [&](int i) {
      return __funnelshift_r(words[kWord + i], words[kWord + i + 1], shift_ * 8);
    };
    return {word(0), word(1), word(2), word(3)};
  }

  __device__ const uint8_t* end() const { return params_.w.row_data(params_.n - 1) + params_.k; }

  __device__ uint4* overflow(uint32_t slot, uint32_t pass) const {
    return &shared_.overflow[slot][lanes_.first_row + pass * Lanes::kRowsAtOnce];
  }

  // A row's lanes each take the overflow of another pass.
  template <typename BytesAt>
  __device__ void copy(const uint8_t* first, uint32_t passes, uint32_t slot,
                       BytesAt bytes_at) const {
    const int64_t pass_bytes = Lanes::kRowsAtOnce * params_.w.row_stride;
    const uint8_t* source = first + lanes_.byte;
#pragma unroll
    for (int pass = 0; pass < Lanes::kPasses; ++pass, source += pass_bytes) {
      if (pass < passes) {
        ptx::cp_async_bytes(lanes_.place(shared_, slot, pass), source, bytes_at(lanes_.byte));
      }
    }
    if (const uint32_t pass = lanes_.byte / kVectorBytes; pass < passes) {
      ptx::cp_async_bytes(overflow(slot, pass), first + (pass * pass_bytes + C::kTileK),
                          bytes_at(C::kTileK));
    }
  }

  // cp.async reads a whole vector even if it keeps only a part, and w may end within one.
  template <typename BytesAt>
  __device__ void copy_near_end(const uint8_t* first, uint32_t passes, uint32_t slot,
                                BytesAt bytes_at) const {
    using Vector = gpu::Packet<C::kWType, kVectorBytes>;
    const int64_t pass_bytes = Lanes::kRowsAtOnce * params_.w.row_stride;
#pragma unroll 1
    for (uint32_t turn = 0; turn <= passes; ++turn) {
      const bool is_overflow = turn == passes;
      const uint32_t pass = is_overflow ? lanes_.byte / kVectorBytes : turn;
      if (pass >= passes) return;
      const uint32_t byte = is_overflow ? C::kTileK : lanes_.byte;
      uint4* place = is_overflow ? overflow(slot, pass) : lanes_.place(shared_, slot, pass);
      const uint8_t* source = first + (pass * pass_bytes + byte);
      const uint32_t count = bytes_at(byte);
      if (source + kVectorBytes > end()) {
        *reinterpret_cast<Vector*>(place) = Vector::gather(source, 1, count);
      } else {
        ptx::cp_async_bytes(place, source, count);
      }
    }
  }

  __device__ void finish(PipelineState<C::kStages>& ring) const {
    constexpr int kAtOnce = std::min(Lanes::kPasses, 4);  // as many as registers allow
    static_assert(Lanes::kPasses % kAtOnce == 0);
    const uint32_t slot = ring.slot();
    const bool is_last = lanes_.byte + kVectorBytes == C::kTileK;
    const uint4* next = is_last ? overflow(slot, 0) : lanes_.place(shared_, slot, 0, /*ahead=*/1);
    const uint32_t next_stride = is_last ? Lanes::kRowsAtOnce : kThreads;
    ptx::cp_async_wait<kLead>();
    __syncwarp();
#pragma unroll
    for (int first = 0; first < Lanes::kPasses; first += kAtOnce) {
      uint4 pairs[kAtOnce][2];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        pairs[i][0] = *lanes_.place(shared_, slot, first + i);
        pairs[i][1] = next[(first + i) * next_stride];
      }
      __syncwarp();
      // Registers cannot be indexed. A warp diverges here only if the pitch is no multiple of four.
      const auto write = [&]<int kWord>(std::integral_constant<int, kWord>) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          *lanes_.place(shared_, slot, first + i) = shifted<kWord>(pairs[i]);
        }
      };
      using std::integral_constant;
      if (shift_ < 8) {
        shift_ < 4 ? write(integral_constant<int, 0>{}) : write(integral_constant<int, 1>{});
      } else {
        shift_ < 12 ? write(integral_constant<int, 2>{}) : write(integral_constant<int, 3>{});
      }
    }
    ring.producer_commit();
  }

  const Params& params_;
  SharedMemory<C>& shared_;
  Lanes lanes_;
  uint32_t shift_;
};

}  // namespace mirgemm::sm90::unaligned
