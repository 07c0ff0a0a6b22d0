// quantize on a GPU. A team that holds a whole group finds its amax and encodes it from registers,
// so x is read once. Larger groups take two launches, the first of which leaves their amaxes in
// scratch memory. Shared memory holds one maximum for each warp, behind one __syncthreads.
#include "cuda/backend.h"
#include "cuda/launch.cuh"
#include "ptx/grid_dependency.cuh"
#include "ptx/warp.cuh"
#include "quantize/share.cuh"

namespace mirgemm::gpu {
namespace {

enum class Pass : uint8_t {
  whole,      // find amax, then encode
  find_amax,  // into scratch
  encode,     // by the given scale, or else by the amax in scratch
};

using Values = float[kPacketsPerThread][kPacketSize];

__device__ float team_amax(const Values& values, uint32_t team_threads) {
  float amax = 0;
#pragma unroll
  for (const auto& packet : values) {
#pragma unroll
    for (const float value : packet) amax = fmaxf(amax, fabsf(value));
  }
  if (team_threads < ptx::kWarpSize) {
    for (uint32_t distance = team_threads / 2; distance > 0; distance /= 2) {
      amax = fmaxf(amax, __shfl_xor_sync(ptx::kAllLanes, amax, distance));
    }
    return amax;
  }

  // Magnitudes order as their bits do.
  uint32_t bits = __reduce_max_sync(ptx::kAllLanes, __float_as_uint(amax));
  if (team_threads > ptx::kWarpSize) {
    __shared__ uint32_t warp_bits[kMostTeamThreads / ptx::kWarpSize];
    const uint32_t lane = ptx::lane_index();
    if (lane == 0) warp_bits[threadIdx.x / ptx::kWarpSize] = bits;
    __syncthreads();
    bits = __reduce_max_sync(ptx::kAllLanes,
                             lane < team_threads / ptx::kWarpSize ? warp_bits[lane] : 0);
  }
  return __uint_as_float(bits);
}

template <DType kQ>
__device__ void encode(const QuantizeProblem& problem, const Share& share, Values& values,
                       float scale) {
  const float inverse = 1.0F / scale;
#pragma unroll
  for (int i = 0; i < kPacketsPerThread; ++i) {
#pragma unroll
    for (float& value : values[i]) value *= inverse;
    const Piece& piece = share.pieces[i];
    if (piece.count == 0) continue;
    Packet<kQ>::encode(values[i]).store(problem.q, piece.row * problem.q_row_stride + piece.col,
                                        piece.count);
  }
}

template <DType kX, Pass kPass>
__global__ void __launch_bounds__(kMostTeamThreads)
    quantize_kernel(const __grid_constant__ QuantizeProblem problem, const Teams teams,
                    uint32_t* amax_bits) {
  // A product that follows can then set up, and prefetch its weights, while this kernel runs.
  ptx::let_next_kernel_start();
  const Share share = teams.share(blockIdx.x, threadIdx.x);
  ptx::wait_for_earlier_kernels();
  Packet<kX> packets[kPacketsPerThread];
  load_share(packets, problem.x, share);
  Values values;
#pragma unroll
  for (int i = 0; i < kPacketsPerThread; ++i) {
    packets[i].decode(values[i]);
#pragma unroll
    for (float& value : values[i]) value = infinity_to_nan(value);
  }

  const auto group_amax = [&] {
    return amax_bits + int64_t{share.grid_row} * problem.groups.grid_cols() + share.grid_col;
  };
  if constexpr (kPass == Pass::find_amax) {
    const float amax = team_amax(values, teams.team_threads());
    if (share.leads_team) atomicMax(group_amax(), __float_as_uint(amax));
  } else {
    float scale;
    if (kPass == Pass::encode && problem.given.data != nullptr) {
      scale = problem.given.cell(share.grid_row, share.grid_col);
    } else {
      scale = problem.rule.scale(kPass == Pass::whole ? team_amax(values, teams.team_threads())
                                                      : __uint_as_float(*group_amax()));
      if (share.leads_group) problem.computed.cell(share.grid_row, share.grid_col) = scale;
    }
    if (problem.rule.dtype == DType::e4m3) {
      encode<DType::e4m3>(problem, share, values, scale);
    } else {
      encode<DType::e5m2>(problem, share, values, scale);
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
    return launch<quantize_kernel<kX, Pass::whole>>(shape, runtime, problem, teams, amax_bits);
  }
  if (!is_given) {
    const int64_t bytes = problem.groups.count() * sizeof *amax_bits;
    amax_bits = static_cast<uint32_t*>(runtime.scratch(bytes));
    check(cudaMemsetAsync(amax_bits, 0, bytes, static_cast<cudaStream_t>(runtime.stream())),
          "clearing scratch memory");
    launch<quantize_kernel<kX, Pass::find_amax>>(shape, runtime, problem, teams, amax_bits);
  }
  launch<quantize_kernel<kX, Pass::encode>>(shape, runtime, problem, teams, amax_bits);
}

}  // namespace

void quantize(const QuantizeProblem& problem, const DeviceInfo& device, Runtime& runtime) {
  switch (problem.x.dtype) {
    case DType::bf16: return run<DType::bf16>(problem, device, runtime);
    case DType::f16: return run<DType::f16>(problem, device, runtime);
    default: return run<DType::f32>(problem, device, runtime);
  }
}

}  // namespace mirgemm::gpu
