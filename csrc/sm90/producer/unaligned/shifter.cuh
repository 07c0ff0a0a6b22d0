// How the unaligned producer loads rows of w that are not made of aligned words.
//
// A row's K step straddles one more aligned vector than the stage has room for. These vectors are
// copied as they are: into the stage, and the extra one into the producer's state. Some steps later
// they have arrived, and the row is shifted into place. A thread's rows are a multiple of 16 apart,
// so they all need the same shift.
//
// Shared memory's bandwidth sets the pace: shifting a tile writes, reads and rewrites it, which
// takes longer than its wgmmas.
#pragma once

#include "cuda/packet.cuh"
#include "ptx/load.cuh"
#include "sm90/producer/unaligned/row_lanes.cuh"

namespace mirgemm::sm90 {

template <typename Producer>
class Shifter {
  using Shape = typename Producer::Shape;
  using Pipeline = PipelineState<Producer::kStages>;

 public:
  __device__ Shifter(const Params& params, Shared<Producer> shared, uint32_t thread)
      : params_(params),
        shared_(shared),
        lanes_(thread),
        shift_(misalignment(params.sources.w.row_data(lanes_.first_row))) {}

  template <typename Scheduler>
  __device__ void run(Scheduler scheduler, Pipeline& pipeline) {
    Pipeline arrivals(shared_.state.barriers);
    uint32_t under_way = 0;
    for (; !scheduler.done(); scheduler.next()) {
      const WorkTile tile = scheduler.tile();
      const uint32_t top = tile.col + lanes_.first_row;
      const uint32_t passes = min(Lanes::passes(top, params_.n()), Lanes::kPasses);
      const uint8_t* source = params_.sources.w.row_data(top) + tile.k_begin * Shape::kK - shift_;
#pragma unroll 1
      for (uint32_t step = tile.k_begin; step < tile.k_end; ++step) {
        const uint32_t left = params_.k - step * Shape::kK;
        pipeline.producer_acquire();
        const auto bytes_at = [&](uint32_t byte) {
          return min(left + shift_ - min(left + shift_, byte), kVectorBytes);
        };
        if (left >= Shape::kK + kVectorBytes) {
          copy(source, passes, pipeline.stage(), [](uint32_t) { return kVectorBytes; });
        } else if (source + (Shape::kN * params_.sources.w.row_stride + Shape::kK + kVectorBytes) <=
                   end()) {
          copy(source, passes, pipeline.stage(), bytes_at);
        } else {
          copy_near_end(source, passes, pipeline.stage(), bytes_at);
        }
        ptx::cp_async_commit();
        pipeline.advance();
        source += Shape::kK;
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
  using Lanes = RowLanes<Producer, uint4>;
  static_assert(Lanes::kPasses <= Lanes::kLanes);

  // Steps between a copy and its shift. Consumers may hold two stages while they wait for a third.
  static constexpr int kLead = Producer::kStages - 3;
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

  __device__ const uint8_t* end() const {
    return params_.sources.w.row_data(params_.n() - 1) + params_.k;
  }

  __device__ uint4* extra_vector(uint32_t stage, uint32_t pass) const {
    return &shared_.state.extra_vectors[stage][lanes_.first_row + pass * Lanes::kRowsAtOnce];
  }

  // The lanes of a row share out the extra vectors: lane i copies that of pass i.
  template <typename BytesAt>
  __device__ void copy(const uint8_t* first, uint32_t passes, uint32_t stage,
                       BytesAt bytes_at) const {
    const int64_t pass_bytes = Lanes::kRowsAtOnce * params_.sources.w.row_stride;
    const uint8_t* source = first + lanes_.byte;
#pragma unroll
    for (int pass = 0; pass < Lanes::kPasses; ++pass, source += pass_bytes) {
      if (pass < passes) {
        ptx::cp_async_bytes(lanes_.place(shared_.buffers[stage], pass), source,
                            bytes_at(lanes_.byte));
      }
    }
    if (const uint32_t pass = lanes_.byte / kVectorBytes; pass < passes) {
      ptx::cp_async_bytes(extra_vector(stage, pass), first + (pass * pass_bytes + Shape::kK),
                          bytes_at(Shape::kK));
    }
  }

  // cp.async reads a whole vector even if it keeps only a part, and w may end within one.
  template <typename BytesAt>
  __device__ void copy_near_end(const uint8_t* first, uint32_t passes, uint32_t stage,
                                BytesAt bytes_at) const {
    using Vector = gpu::Packet<Shape::kWType, kVectorBytes>;
    const int64_t pass_bytes = Lanes::kRowsAtOnce * params_.sources.w.row_stride;
#pragma unroll 1
    for (uint32_t i = 0; i <= passes; ++i) {
      const bool is_extra = i == passes;
      const uint32_t pass = is_extra ? lanes_.byte / kVectorBytes : i;
      if (pass >= passes) return;
      const uint32_t byte = is_extra ? Shape::kK : lanes_.byte;
      uint4* place =
          is_extra ? extra_vector(stage, pass) : lanes_.place(shared_.buffers[stage], pass);
      const uint8_t* source = first + (pass * pass_bytes + byte);
      const uint32_t count = bytes_at(byte);
      if (source + kVectorBytes > end()) {
        *reinterpret_cast<Vector*>(place) = Vector::gather(source, 1, count);
      } else {
        ptx::cp_async_bytes(place, source, count);
      }
    }
  }

  // Waits for the oldest copies under way, shifts them, and passes their stage on.
  __device__ void finish(Pipeline& pipeline) const {
    constexpr int kAtOnce = std::min(Lanes::kPasses, 4);  // as many as registers allow
    static_assert(Lanes::kPasses % kAtOnce == 0);
    const uint32_t stage = pipeline.stage();
    const bool is_last = lanes_.byte + kVectorBytes == Shape::kK;
    const uint4* next =
        is_last ? extra_vector(stage, 0) : lanes_.place(shared_.buffers[stage], 0, /*ahead=*/1);
    const uint32_t next_stride = is_last ? Lanes::kRowsAtOnce : kWarpgroupThreads;
    ptx::cp_async_wait<kLead>();
    __syncwarp();
#pragma unroll
    for (int first = 0; first < Lanes::kPasses; first += kAtOnce) {
      uint4 pairs[kAtOnce][2];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        pairs[i][0] = *lanes_.place(shared_.buffers[stage], first + i);
        pairs[i][1] = next[(first + i) * next_stride];
      }
      __syncwarp();
      // Registers cannot be indexed. A warp diverges here only if the pitch is no multiple of four.
      const auto write = [&]<int kWord>(std::integral_constant<int, kWord>) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          *lanes_.place(shared_.buffers[stage], first + i) = shifted<kWord>(pairs[i]);
        }
      };
      using std::integral_constant;
      if (shift_ < 8) {
        shift_ < 4 ? write(integral_constant<int, 0>{}) : write(integral_constant<int, 1>{});
      } else {
        shift_ < 12 ? write(integral_constant<int, 2>{}) : write(integral_constant<int, 3>{});
      }
    }
    pipeline.producer_commit();
  }

  const Params& params_;
  Shared<Producer> shared_;
  Lanes lanes_;
  uint32_t shift_;
};

}  // namespace mirgemm::sm90
