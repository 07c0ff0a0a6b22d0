// quantize on a GPU. A team that holds a whole group finds its amax and encodes it from registers,
// so x is read once. Larger groups take two launches, the first of which leaves their amaxes in
// scratch memory. Shared memory holds one maximum for each warp, behind one __syncthreads.
#include "cuda/launch.h"
#include "cuda/routing.cuh"
#include "ptx/grid_dependency.cuh"
#include "ptx/warp.cuh"
#include "quantize/quantize.h"
#include "quantize/reduce.cuh"
#include "quantize/share.cuh"

namespace mirgemm::gpu {
namespace {

enum class Pass : uint8_t {
  whole,      // find amax, then encode
  find_amax,  // into scratch
  encode,     // by the given scale, or else by the amax in scratch
  // These are whole passes of plain teams in aligned rows.
  plain,
  single,     // with one packet for each thread
  streaming,  // where x leaves L2 first
};

constexpr bool is_plain(Pass pass) { return pass >= Pass::plain; }
constexpr int packets_of(Pass pass) { return pass == Pass::single ? 1 : kPacketsPerThread; }

template <DType kX, int kPackets>
__device__ float team_amax(const Packet<kX> (&packets)[kPackets], uint32_t team_threads) {
  float amax = 0;
#pragma unroll
  for (const auto& packet : packets) amax = fmaxf(amax, packet.amax());
  if (team_threads < ptx::kWarpSize) return lanes_max({amax}, team_threads);
  return team_threads == ptx::kWarpSize ? warp_max(amax) : block_max(amax);
}

template <DType kQ, bool kPlain, DType kX, int kPackets>
__device__ void encode(const QuantizeProblem& problem, const Share& share,
                       const Packet<kX> (&packets)[kPackets], float scale) {
  const float inverse = 1.0F / scale;
#pragma unroll
  for (int i = 0; i < kPackets; ++i) {
    const Piece& piece = share.pieces[i];
    if (piece.count == 0) continue;
    const Packet<kQ> encoded = packets[i].template quantized<kQ>(inverse);
    uint8_t* row = problem.q + piece.row * problem.q_row_stride;
    if constexpr (kPlain) {
      reinterpret_cast<Packet<kQ>*>(row)[packet_index(piece)] = encoded;
    } else {
      encoded.store(row, piece.col, piece.count);
    }
  }
}

// Returns whether the share had any such piece.
__device__ bool leave_out_from(int32_t row, Share& share) {
  bool had_any = false;
#pragma unroll
  for (Piece& piece : share.pieces) {
    if (piece.count == 0 || piece.row < row) continue;
    piece.count = 0;
    had_any = true;
  }
  return had_any;
}

template <DType kX, Pass kPass>
__device__ void quantize_share(const QuantizeProblem& problem, const Teams& teams,
                               const Share& share, uint32_t* amax_bits) {
  constexpr bool kPlain = is_plain(kPass);
  Packet<kX> packets[packets_of(kPass)];  // they stay packed, so that more teams fit on an SM
  load_share<kPlain, /*kLastUse=*/kPass == Pass::streaming>(packets, problem.x, share);

  const auto group_amax = [&] {
    return amax_bits + int64_t{share.grid_row} * problem.groups.grid_cols() + share.grid_col;
  };
  if constexpr (kPass == Pass::find_amax) {
    const float amax = team_amax(packets, teams.team_threads());
    if (share.leads_team) atomicMax(group_amax(), __float_as_uint(amax));
  } else {
    float scale;
    if (kPass == Pass::encode && problem.given.data != nullptr) {
      scale = problem.given.at_block(share.grid_row, share.grid_col);
    } else {
      scale = problem.rule.scale(kPass == Pass::encode ? __uint_as_float(*group_amax())
                                                       : team_amax(packets, teams.team_threads()));
      if (share.leads_group) problem.computed.at_block(share.grid_row, share.grid_col) = scale;
    }
    if (problem.rule.dtype == DType::e4m3) {
      encode<DType::e4m3, kPlain>(problem, share, packets, scale);
    } else {
      encode<DType::e5m2, kPlain>(problem, share, packets, scale);
    }
  }
}

template <DType kX, Pass kPass>
__global__ void __launch_bounds__(kMostTeamThreads)
    quantize_kernel(const __grid_constant__ QuantizeProblem problem, const Teams teams,
                    uint32_t* amax_bits) {
  // A product that follows can then set up, and prefetch its weights, while this kernel runs.
  ptx::let_next_kernel_start();
  constexpr bool kPlain = is_plain(kPass);
  Share share =
      kPlain ? teams.plain_share(blockIdx.x, threadIdx.x) : teams.share(blockIdx.x, threadIdx.x);
  const Piece last = share.pieces[packets_of(kPass) - 1];
  ptx::wait_for_earlier_kernels_with(problem, last.row, last.col, last.count);
  if (!kPlain && problem.routing.exists()) {
    leave_out_from(routed_rows(problem.routing, problem.groups.rows), share);
  }
  quantize_share<kX, kPass>(problem, teams, share, amax_bits);
}

// The plain pass for many routed rows. Under expert parallelism most have no expert, and starting
// blocks for them would take longer than quantizing the others. So each block takes the shares of
// several, until it comes to such a row.
template <DType kX>
__global__ void __launch_bounds__(kMostTeamThreads)
    quantize_routed_kernel(const __grid_constant__ QuantizeProblem problem, const Teams teams,
                           uint32_t blocks) {
  ptx::let_next_kernel_start();
  ptx::wait_for_earlier_kernels_with(problem, teams);
  const int32_t rows = routed_rows(problem.routing, problem.groups.rows);
  for (uint32_t block = blockIdx.x; block < blocks; block += gridDim.x) {
    Share share = teams.plain_share(block, threadIdx.x);
    const bool is_last = leave_out_from(rows, share);
    quantize_share<kX, Pass::plain>(problem, teams, share, /*amax_bits=*/nullptr);
    if (__syncthreads_or(is_last)) return;
  }
}

LaunchShape shape_for(const Teams& teams, const DeviceInfo& device) {
  return {
      .blocks = teams.blocks(), .threads = teams.block_threads(), .starts_early = device.runs_sm90};
}

template <DType kX>
void run_plain(const QuantizeProblem& problem, const Teams& teams, const DeviceInfo& device,
               Runtime& runtime) {
  const auto run = [&](auto kernel, const Teams& own) {
    launch(kernel, shape_for(own, device), runtime, problem, own, /*amax_bits=*/nullptr);
  };
  // While the GPU has a thread for each packet, latency counts. Beyond that, bytes in flight do.
  constexpr int64_t kThreadsAtOnce = 1280;  // on an SM
  const Teams singles(problem.groups, /*whole_groups=*/true, /*thread_packets=*/1);
  if (singles.are_plain() && singles.threads() <= device.processors * kThreadsAtOnce) {
    return run(quantize_kernel<kX, Pass::single>, singles);
  }

  // Fewer waves stop sooner, but with smaller teams a long loop slows rows that are all routed.
  const bool has_wide_teams = teams.team_threads() >= kWarpThreads;
  const int64_t waves = has_wide_teams ? 3 : 12;
  LaunchShape few = shape_for(teams, device);
  few.blocks = device.processors * (waves * kThreadsAtOnce / few.threads);
  if (problem.routing.exists() && few.blocks < teams.blocks()) {
    return launch(quantize_routed_kernel<kX>, few, runtime, problem, teams, teams.blocks());
  }

  // L2 could not keep such an x, but may keep much of q for the product. A smaller team reads only
  // parts of a line at a time, and would fetch it again.
  constexpr int64_t kCachedBytes = 24 << 20;
  const int64_t codes = problem.x.rows * problem.x.cols;
  const bool streams =
      codes * bytes_of(kX) > kCachedBytes && codes < 6 * kCachedBytes && has_wide_teams;
  run(streams ? quantize_kernel<kX, Pass::streaming> : quantize_kernel<kX, Pass::plain>, teams);
}

template <DType kX>
void run(const QuantizeProblem& problem, const DeviceInfo& device, Runtime& runtime) {
  const bool is_given = problem.given.data != nullptr;
  const Teams teams(problem.groups, /*whole_groups=*/!is_given);
  const LaunchShape shape = shape_for(teams, device);
  uint32_t* amax_bits = nullptr;
  if (!is_given && !teams.slices_groups()) {
    return problem.x.has_aligned_rows() && teams.are_plain()
               ? run_plain<kX>(problem, teams, device, runtime)
               : launch(quantize_kernel<kX, Pass::whole>, shape, runtime, problem, teams, nullptr);
  }
  if (!is_given) {
    amax_bits = zeroed_words(problem.groups.count(), runtime);
    launch(quantize_kernel<kX, Pass::find_amax>, shape, runtime, problem, teams, amax_bits);
  }
  launch(quantize_kernel<kX, Pass::encode>, shape, runtime, problem, teams, amax_bits);
}

// A row belongs to the first expert whose offset lies beyond it, even if some offsets fall.
__global__ void spread_kernel(const ScaleGrid given, const Routing routing, uint32_t rows,
                              float* scales) {
  const uint32_t row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= rows) return;
  int64_t expert = 0;
  while (expert + 1 < routing.experts && routing.offset(expert) <= row) ++expert;
  scales[row] = load_float(given.data, given.dtype, expert * given.expert_stride);
}

// Turns a scale for each expert into one for each row.
QuantizeProblem with_row_scales(QuantizeProblem problem, Runtime& runtime) {
  constexpr int kThreads = 256;
  const uint32_t rows = problem.groups.rows;
  auto* scales = static_cast<float*>(runtime.scratch(int64_t{rows} * sizeof(float)));
  launch(spread_kernel, {.blocks = ceil_div(rows, kThreads), .threads = kThreads}, runtime,
         problem.given, problem.routing, rows, scales);
  problem.given = {.data = scales, .block_rows = 1, .row_stride = 1};
  problem.groups.block_rows = 1;
  return problem;
}

}  // namespace

void quantize(const QuantizeProblem& problem, const DeviceInfo& device, Runtime& runtime) {
  if (problem.given.expert_stride != 0)
    return quantize(with_row_scales(problem, runtime), device, runtime);
  switch (problem.x.dtype) {
    case DType::bf16: return run<DType::bf16>(problem, device, runtime);
    case DType::f16: return run<DType::f16>(problem, device, runtime);
    default: return run<DType::f32>(problem, device, runtime);
  }
}

}  // namespace mirgemm::gpu
