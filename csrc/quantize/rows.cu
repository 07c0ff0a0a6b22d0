// quantize for activations. A team finds its group's amax and encodes it from registers, so x is
// read once. Shared memory holds one maximum for each warp, behind one __syncthreads.
#include "cuda/launch.h"
#include "cuda/packet.cuh"
#include "cuda/routing.cuh"
#include "ptx/grid_dependency.cuh"
#include "quantize/reduce.cuh"
#include "quantize/row_teams.h"
#include "quantize/rows.h"

namespace mirgemm::gpu {
namespace {

// All that the kernels need, in few lines of the constant cache.
struct RowsCall {
  RowTeams teams;
  uint32_t rows;
  ScaleRule rule;
  const uint8_t* x;
  int64_t x_pitch;
  uint8_t* q;
  int64_t q_pitch;
  ScaleOutput scales;
  int64_t scale_col_stride;
};

// A second call must follow a __syncthreads, as nothing else guards its shared memory.
__device__ float row_team_max(float magnitude, uint32_t team, uint32_t team_threads) {
  __shared__ float of_warp[kMostTeamWarps];
  if (team_threads < ptx::kWarpSize) return lanes_max({magnitude}, team_threads);
  magnitude = warp_max(magnitude);
  const uint32_t warps = team_threads / ptx::kWarpSize;
  if (warps == 1) return magnitude;
  const uint32_t lane = ptx::lane_index();
  if (lane == 0) of_warp[threadIdx.x / ptx::kWarpSize] = magnitude;
  __syncthreads();
  return warp_max(lane < warps ? of_warp[team * warps + lane] : 0);
}

// One thread's packets of one group. With kStreams, they are the first thing that L2 will evict.
template <DType kX, int kPackets, bool kStreams>
class GroupPackets {
 public:
  __device__ GroupPackets(const RowsCall& call, uint32_t block, uint32_t rows) : call_(call) {
    const GroupShare share = call.teams.share(block, threadIdx.x);
    team_ = share.team;
    row_ = share.row;
    packet_ = share.first_packet + share.member;
    reach_ = row_ < rows ? static_cast<int>(share.packets - share.member) : 0;
    led_col_ = share.member == 0 && reach_ > 0 ? static_cast<int>(share.grid_col) : -1;
    source_ = reinterpret_cast<const Packet<kX>*>(call.x + row_ * call.x_pitch) + packet_;
  }

  __device__ void wait_for_earlier_kernels() const {
    ptx::wait_for_earlier_kernels_with(call_, reach_, source_);
  }

  __device__ void quantize() const {
    Packet<kX> packets[kPackets]{};  // they stay packed, so that more teams fit on an SM
#pragma unroll
    for (int i = 0; i < kPackets; ++i) {
      if (has(i)) packets[i] = Packet<kX>::template load_whole<kStreams>(source_ + offset(i));
    }
#pragma unroll
    for (Packet<kX>& packet : packets) packet = packet.infinities_to_nan();
    Packet<kX> largest = packets[0];
#pragma unroll
    for (int i = 1; i < kPackets; ++i) largest.grow_to(packets[i]);
    const float amax = row_team_max(largest.largest_magnitude(), team_, call_.teams.team_threads());
    call_.rule.dtype == DType::e4m3 ? store<DType::e4m3>(packets, amax)
                                    : store<DType::e5m2>(packets, amax);
  }

 private:
  __device__ int offset(int i) const { return i * call_.teams.team_threads(); }
  __device__ bool has(int i) const { return offset(i) < reach_; }

  template <DType kQ>
  __device__ void store(const Packet<kX> (&packets)[kPackets], float amax) const {
    // With the type known, its largest value is a constant.
    const float scale = ScaleRule{kQ, call_.rule.pow2, call_.rule.amax_limit}.scale(amax);
    const float inverse = 1.0F / scale;
    auto* const codes = reinterpret_cast<Packet<kQ>*>(call_.q + row_ * call_.q_pitch) + packet_;
#pragma unroll
    for (int i = 0; i < kPackets; ++i) {
      const Packet<kQ> encoded = packets[i].template scaled<kQ>(inverse);
      if (has(i)) codes[offset(i)] = encoded;
    }
    if (led_col_ >= 0) call_.scales.at_block(row_, led_col_ * call_.scale_col_stride) = scale;
  }

  const RowsCall& call_;
  uint32_t team_;
  uint32_t row_;
  uint32_t packet_;  // its first
  int reach_;        // packets from there to the group's end
  int led_col_;      // in the grid of scales, if this thread writes the group's
  const Packet<kX>* source_;
};

// On Hopper, so few that 384 threads fit beside a lean product.
template <DType kX>
#if __CUDA_ARCH__ == 900
constexpr int kRowsRegisters = kX == DType::f32 ? 64 : 32;
#else
constexpr int kRowsRegisters = 64;
#endif

template <DType kX, int kPackets, bool kClaimsBarriers, bool kStreams = false>
__global__ void __maxnreg__(kRowsRegisters<kX>)
    quantize_rows_kernel(const __grid_constant__ RowsCall call) {
  // A product that follows can then set up, and prefetch its weights, while this kernel runs.
  ptx::let_next_kernel_start();
  if constexpr (kClaimsBarriers) ptx::claim_all_barriers(call.rows);
  const GroupPackets<kX, kPackets, kStreams> packets(call, blockIdx.x, call.rows);
  packets.wait_for_earlier_kernels();
  packets.quantize();
}

// For many routed rows. Under expert parallelism most have no expert, and starting blocks for them
// would take longer than quantizing the others. So each block does the work of several.
template <DType kX, int kPackets>
__global__ void __launch_bounds__(kMostTeamThreads)
    quantize_routed_rows_kernel(const __grid_constant__ RowsCall call, const Routing routing) {
  ptx::let_next_kernel_start();
  ptx::wait_for_earlier_kernels_with(call, routing);
  const uint32_t rows = routed_rows(routing, call.rows);
  for (uint32_t block = blockIdx.x; call.teams.has_work(block, rows); block += gridDim.x) {
    GroupPackets<kX, kPackets, /*kStreams=*/true>(call, block, rows).quantize();
    if (call.teams.team_threads() > ptx::kWarpSize) __syncthreads();
  }
}

// A team that reads only parts of a line at a time would fetch it again.
bool can_stream(const RowTeams& teams) { return teams.team_threads() * kVectorBytes >= 128; }

// L2 could not keep such an x, but may keep much of q for the product.
bool should_stream(const Matrix& x) {
  constexpr int64_t kCachedBytes = 24 << 20;
  const int64_t codes = x.rows * x.cols;
  return codes * bytes_of(x.dtype) > kCachedBytes && codes < 6 * kCachedBytes;
}

// More than four blocks with four packets in each thread would only fill the SMs unevenly.
template <DType kX>
auto rows_kernel_for(const RowTeams& teams, bool streams) {
  if (teams.thread_packets() == 1) return quantize_rows_kernel<kX, 1, false>;
  if (teams.thread_packets() > 2) {
    return streams ? quantize_rows_kernel<kX, kPacketsPerThread, true, true>
                   : quantize_rows_kernel<kX, kPacketsPerThread, true>;
  }
  if (teams.are_spread()) return quantize_rows_kernel<kX, 2, true>;
  return streams ? quantize_rows_kernel<kX, 2, false, true> : quantize_rows_kernel<kX, 2, false>;
}

template <DType kX>
void launch_rows(const QuantizeProblem& problem, const RowTeams& teams, const DeviceInfo& device,
                 Runtime& runtime) {
  const RowsCall call{.teams = teams,
                      .rows = static_cast<uint32_t>(problem.groups.rows),
                      .rule = problem.rule,
                      .x = problem.x.row_data(0),
                      .x_pitch = problem.x.pitch_bytes(),
                      .q = problem.q,
                      .q_pitch = problem.q_row_stride,
                      .scales = problem.computed,
                      .scale_col_stride = problem.computed_col_stride};
  LaunchShape shape{.blocks = teams.blocks(call.rows),
                    .threads = teams.block_threads(),
                    .starts_early = device.runs_sm90};
  // Fewer would stop sooner, but end unevenly where all rows are routed.
  constexpr int kRoutedSmThreads = 12288;
  const int64_t few = int64_t{device.processors} * (kRoutedSmThreads / shape.threads);
  if (!problem.routing.exists() || shape.blocks <= few || !can_stream(teams)) {
    const bool streams = can_stream(teams) && should_stream(problem.x);
    return launch(rows_kernel_for<kX>(teams, streams), shape, runtime, call);
  }
  shape.blocks = few;
  launch(teams.thread_packets() > 2 ? quantize_routed_rows_kernel<kX, kPacketsPerThread>
                                    : quantize_routed_rows_kernel<kX, 2>,
         shape, runtime, call, problem.routing);
}

}  // namespace

bool try_quantize_rows(const QuantizeProblem& problem, const DeviceInfo& device, Runtime& runtime) {
  if (problem.given.data != nullptr || !problem.x.has_aligned_rows()) return false;
  const std::optional<RowTeams> teams = RowTeams::of(problem.groups, device);
  if (!teams) return false;
  switch (problem.x.dtype) {
    case DType::bf16: launch_rows<DType::bf16>(problem, *teams, device, runtime); break;
    case DType::f16: launch_rows<DType::f16>(problem, *teams, device, runtime); break;
    default: launch_rows<DType::f32>(problem, *teams, device, runtime);
  }
  return true;
}

}  // namespace mirgemm::gpu
