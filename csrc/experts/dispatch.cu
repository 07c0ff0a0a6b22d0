// Dispatch on a GPU, in one launch. Each block sorts its own tokens' choices (block_sort.cuh),
// reads each of those tokens once, and writes it wherever it is needed.
//
// Shared memory holds the sort, and one maximum for each warp behind one __syncthreads in a round.
#include "cuda/launch.h"
#include "epilogue/store.cuh"
#include "experts/block_sort.cuh"
#include "experts/experts.h"
#include "experts/token_split.h"
#include "ptx/grid_dependency.cuh"
#include "quantize/float_packet.cuh"
#include "quantize/reduce.cuh"

namespace mirgemm::gpu {
namespace {

// A block's tokens, and this thread's place among its teams.
class Seat {
 public:
  __device__ Seat(const Dispatch& dispatch, const TokenSplit& split)
      : begin(blockIdx.x * split.block_tokens),
        end(min(begin + split.block_tokens, dispatch.choices.tokens)),
        team(threadIdx.x / split.by_team_threads),
        member(threadIdx.x - (team * split.team_threads)),
        dispatch_(dispatch) {}

  __device__ void sort(BlockSort& shared) {
    const uint32_t top_k = dispatch_.choices.top_k;
    rows_ = shared.run(dispatch_, begin * top_k, end * top_k);
  }

  // After the sort. Calls visit(row, weight) for each of a token's rows.
  template <typename Visit>
  __device__ void for_each_row(uint32_t token, Visit visit) const {
    const uint32_t top_k = dispatch_.choices.top_k;
    const Matrix& weights = dispatch_.weights;
    const int32_t* rows = rows_ + ((token - begin) * top_k);
#pragma unroll 2
    for (uint32_t k = 0; k < top_k; ++k) {
      if (rows[k] != kNoRow) visit(rows[k], weights.data == nullptr ? 1.0F : weights.at(token, k));
    }
  }

  const uint32_t begin;
  const uint32_t end;
  const uint32_t team;
  const uint32_t member;

 private:
  const Dispatch& dispatch_;
  const int32_t* rows_ = nullptr;
};

// For all threads of the block. Rounds alternate between two arrays, and so need only one barrier.
__device__ float team_max(float magnitude, uint32_t team, uint32_t team_warps, uint32_t round) {
  __shared__ float of_warps[2][kMostTeamWarps];
  float* of_warp = of_warps[round % 2];
  const uint32_t lane = ptx::lane_index();
  magnitude = warp_max(magnitude);
  if (lane == 0) of_warp[threadIdx.x / ptx::kWarpSize] = magnitude;
  __syncthreads();
  return warp_max(lane < team_warps ? of_warp[(team * team_warps) + lane] : 0);
}

template <DType kX>
__global__ void __launch_bounds__(kMostTeamThreads)
    dispatch_quantize_kernel(const __grid_constant__ Dispatch dispatch, const TokenSplit split) {
  using Codes = Packet<DType::e4m3>;
  __shared__ BlockSort sort;
  ptx::let_next_kernel_start();
  ptx::wait_for_earlier_kernels();
  Seat seat(dispatch, split);
  const auto packet = [&](uint32_t i) { return seat.member + (i * split.team_threads); };
  const auto has_token = [&](uint32_t token) {
    return seat.team < split.teams && token < seat.end;
  };

  Packet<kX> packets[kPacketsPerThread];
  const auto start_loading = [&](uint32_t token) {
    const Packet<kX>* row = packets_of_row<kX>(dispatch.x, token);
#pragma unroll
    for (int i = 0; i < kPacketsPerThread; ++i) {
      packets[i] = {};
      if (has_token(token) && packet(i) < split.row_packets) packets[i] = row[packet(i)];
    }
  };
  start_loading(seat.begin + seat.team);  // these arrive during the sort
  seat.sort(sort);

  // A lane finds the scale of packet lane % kPacketsPerThread. A group's first lanes store theirs.
  const bool has_groups = dispatch.block_cols != kWhole;
  const uint32_t group_lanes = has_groups ? dispatch.block_cols / kPacketSize : 1;
  const uint32_t in_group = has_groups ? threadIdx.x & (group_lanes - 1) : seat.member;
  const uint32_t group_start = packet(in_group) - in_group;
  const bool stores_scale =
      in_group < (has_groups ? kPacketsPerThread : 1) && group_start < split.row_packets;
  const uint32_t group = group_start >> (__ffs(group_lanes) - 1);
  // With the type known, its largest value is a constant.
  const ScaleRule rule{.pow2 = dispatch.rule.pow2, .amax_limit = dispatch.rule.amax_limit};

  for (uint32_t first = seat.begin, round = 0; first < seat.end; first += split.teams, ++round) {
    float amaxes[kPacketsPerThread];
    float amax = 0;
#pragma unroll
    for (int i = 0; i < kPacketsPerThread; ++i) amax = fmaxf(amax, amaxes[i] = packets[i].amax());
    const float scale = rule.scale(
        has_groups ? lanes_max(amaxes, group_lanes)
                   : team_max(amax, seat.team, split.team_threads / ptx::kWarpSize, round));
    const float inverse = 1.0F / scale;
    Codes codes[kPacketsPerThread];
#pragma unroll
    for (int i = 0; i < kPacketsPerThread; ++i) {
      codes[i] = packets[i].template quantized<DType::e4m3>(
          __shfl_sync(ptx::kAllLanes, inverse, i, kPacketsPerThread));
    }

    const uint32_t token = first + seat.team;
    start_loading(token + split.teams);
    if (!has_token(token)) continue;
    const auto store_codes = [&](int64_t row) {
      auto* place =
          static_cast<Codes*>(dispatch.values) + (row * dispatch.row_stride / kPacketSize);
#pragma unroll
      for (int i = 0; i < kPacketsPerThread; ++i) {
        if (packet(i) < split.row_packets) place[packet(i)] = codes[i];
      }
    };
    const bool sorts_values = dispatch.sources == nullptr;
    if (!sorts_values) store_codes(token);
    if (!sorts_values && !stores_scale) continue;
    seat.for_each_row(token, [&](int32_t row, float weight) {
      if (sorts_values) store_codes(row);
      if (stores_scale) dispatch.scales.at_block(row, group) = scale * weight;
    });
  }
}

__global__ void __launch_bounds__(kMostTeamThreads, 1)
    dispatch_copy_kernel(const __grid_constant__ Dispatch dispatch, const TokenSplit split) {
  __shared__ BlockSort sort;
  ptx::let_next_kernel_start();
  ptx::wait_for_earlier_kernels();
  Seat seat(dispatch, split);
  seat.sort(sort);
  if (seat.team >= split.teams) return;

  const Matrix& x = dispatch.x;
  const Output rows{.data = dispatch.values, .dtype = x.dtype};
  for (uint32_t token = seat.begin + seat.team; token < seat.end; token += split.teams) {
    for (uint32_t packet = seat.member; packet < split.row_packets; packet += split.team_threads) {
      const int64_t col = packet * kPacketSize;
      const auto count = static_cast<int>(x.cols - col);
      Floats values;
      FloatPacket::load(x, token, col, count).decode(x.dtype, values);
      seat.for_each_row(token, [&](int32_t row, float weight) {
        Floats weighted;
#pragma unroll
        for (int i = 0; i < kPacketSize; ++i) weighted[i] = values[i] * weight;
        epilogue::round_and_store(rows, (row * dispatch.row_stride) + col, weighted, count);
      });
    }
  }
}

auto kernel_for(const Dispatch& dispatch) {
  if (dispatch.scales.data == nullptr) return dispatch_copy_kernel;
  return dispatch.x.dtype == DType::bf16 ? dispatch_quantize_kernel<DType::bf16>
                                         : dispatch_quantize_kernel<DType::f16>;
}

}  // namespace

void dispatch(const Dispatch& dispatch, const DeviceInfo& device, Runtime& runtime) {
  const TokenSplit split = split_tokens(dispatch.x.rows, dispatch.x.cols, device);
  const LaunchShape shape{.blocks = split.blocks,
                          .threads = static_cast<int>(split.threads),
                          .starts_early = device.runs_sm90};
  launch(kernel_for(dispatch), shape, runtime, dispatch, split);
}

}  // namespace mirgemm::gpu
