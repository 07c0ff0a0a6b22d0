// quantize on a GPU, for any groups and strides; rows.cu is faster for activations. A team that
// holds a whole group finds its amax and encodes it from registers, so x is read once. Larger
// groups take two launches, the first of which leaves their amaxes in scratch memory. Shared memory
// holds one maximum for each warp, behind one __syncthreads.
#include "cuda/launch.h"
#include "cuda/routing.cuh"
#include "ptx/grid_dependency.cuh"
#include "ptx/warp.cuh"
#include "quantize/quantize.h"
#include "quantize/reduce.cuh"
#include "quantize/rows.h"
#include "quantize/share.cuh"

namespace mirgemm::gpu {
namespace {

enum class Pass : uint8_t {
  whole,      // find amax, then encode
  find_amax,  // into scratch
  encode,     // by the given scale, or else by the amax in scratch
};

template <DType kX>
using Packets = Packet<kX>[kPacketsPerThread];

template <DType kX>
__device__ float team_amax(const Packets<kX>& packets, uint32_t team_threads) {
  float amax = 0;
#pragma unroll
  for (const auto& packet : packets) amax = fmaxf(amax, packet.amax());
  if (team_threads < ptx::kWarpSize) return lanes_max({amax}, team_threads);
  return team_threads == ptx::kWarpSize ? warp_max(amax) : block_max(amax);
}

template <DType kQ, DType kX>
__device__ void encode(const QuantizeProblem& problem, const Share& share,
                       const Packets<kX>& packets, float scale) {
  const float inverse = 1.0F / scale;
#pragma unroll
  for (int i = 0; i < kPacketsPerThread; ++i) {
    const Piece& piece = share.pieces[i];
    if (piece.count == 0) continue;
    const Packet<kQ> encoded = packets[i].template quantized<kQ>(inverse);
    encoded.store(problem.q + piece.row * problem.q_row_stride, piece.col, piece.count);
  }
}

__device__ void leave_out_from(int32_t row, Share& share) {
#pragma unroll
  for (Piece& piece : share.pieces) {
    if (piece.row >= row) piece.count = 0;
  }
}

template <DType kX, Pass kPass>
__global__ void __launch_bounds__(kMostTeamThreads)
    quantize_kernel(const __grid_constant__ QuantizeProblem problem, const Teams teams,
                    uint32_t* amax_bits) {
  // A product that follows can then set up, and prefetch its weights, while this kernel runs.
  ptx::let_next_kernel_start();
  Share share = teams.share(blockIdx.x, threadIdx.x);
  const Piece last = share.pieces[kPacketsPerThread - 1];
  ptx::wait_for_earlier_kernels_with(problem, last.row, last.col, last.count);
  if (problem.routing.exists()) {
    leave_out_from(routed_rows(problem.routing, problem.groups.rows), share);
  }
  Packets<kX> packets;  // they stay packed, so that more teams fit on an SM
  load_share</*kPlain=*/false>(packets, problem.x, share);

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
      if (share.leads_group) problem.computed_at(share.grid_row, share.grid_col) = scale;
    }
    if (problem.rule.dtype == DType::e4m3) {
      encode<DType::e4m3>(problem, share, packets, scale);
    } else {
      encode<DType::e5m2>(problem, share, packets, scale);
    }
  }
}

template <DType kX>
void run(const QuantizeProblem& problem, const DeviceInfo& device, Runtime& runtime) {
  const bool is_given = problem.given.data != nullptr;
  const Teams teams(problem.groups, /*whole_groups=*/!is_given);
  const LaunchShape shape{
      .blocks = teams.blocks(), .threads = teams.block_threads(), .starts_early = device.runs_sm90};
  uint32_t* amax_bits = nullptr;
  if (!is_given && !teams.slices_groups()) {
    return launch(quantize_kernel<kX, Pass::whole>, shape, runtime, problem, teams, nullptr);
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
  if (try_quantize_rows(problem, device, runtime)) return;
  if (problem.given.expert_stride != 0)
    return quantize(with_row_scales(problem, runtime), device, runtime);
  switch (problem.x.dtype) {
    case DType::bf16: return run<DType::bf16>(problem, device, runtime);
    case DType::f16: return run<DType::f16>(problem, device, runtime);
    default: return run<DType::f32>(problem, device, runtime);
  }
}

}  // namespace mirgemm::gpu
