// SwiGLU, or its two gradients, fused with quantize_dual. The results never reach memory as floats:
// where scales take two passes, computing them twice moves fewer bytes than storing them would.
//
// Registers could not hold all of a block's loads in flight, so each operand's tile is staged in
// shared memory, where a thread reads only what it has copied itself. After a __syncthreads the
// gate's memory becomes the DualTile, and the other results wait their turn where the operands
// were.
#include "epilogue/swiglu.h"
#include "ptx/grid_dependency.cuh"
#include "quantize/dual.h"
#include "quantize/dual_passes.cuh"

namespace mirgemm::gpu {
namespace {

struct SwigluParams {
  SwigluProblem problem;
  DualJob jobs[3];  // for the first result, up's gradient, and a recomputed product
  DualOrder tiles;
};

template <DType kX>
__device__ void forward(Packet<kX>& gate, const Packet<kX>& up, float weight) {
#pragma unroll
  for (int i = 0; i < kPacketSize / 2; ++i) {
    const float2 gates = ptx::unpack<kX>(gate.words[i]);
    const float2 ups = ptx::unpack<kX>(up.words[i]);
    gate.words[i] = ptx::pack<kX>(epilogue::Swiglu(gates.x, ups.x).value() * weight,
                                  epilogue::Swiglu(gates.y, ups.y).value() * weight);
  }
}

// Each operand becomes a result: the gate its gradient, up the product, and `grad` up's gradient.
// Returns this packet's term of the weight's gradient.
template <DType kX>
__device__ float backward(Packet<kX>& gate, Packet<kX>& up, Packet<kX>& grad, float weight) {
  float term = 0;
#pragma unroll
  for (int i = 0; i < kPacketSize / 2; ++i) {
    const float2 gates = ptx::unpack<kX>(gate.words[i]);
    const float2 ups = ptx::unpack<kX>(up.words[i]);
    const float2 grads = ptx::unpack<kX>(grad.words[i]);
    const epilogue::Swiglu even(gates.x, ups.x);
    const epilogue::Swiglu odd(gates.y, ups.y);
    const float2 of_up{even.grad_of_up(grads.x), odd.grad_of_up(grads.y)};
    term = fmaf(of_up.y, ups.y, fmaf(of_up.x, ups.x, term));
    gate.words[i] =
        ptx::pack<kX>(even.grad_of_gate(grads.x) * weight, odd.grad_of_gate(grads.y) * weight);
    up.words[i] = ptx::pack<kX>(even.value() * weight, odd.value() * weight);
    grad.words[i] = ptx::pack<kX>(of_up.x * weight, of_up.y * weight);
  }
  return term;
}

// Padding must stay +0, whatever its row's weight is.
template <DType kX>
__device__ void clear_from(int cols, DualFragment<kX>& fragment) {
  if (cols >= kPacketSize) return;
#pragma unroll
  for (int i = 0; i < kPacketSize / 2; ++i) {
    const int left = cols - 2 * i;
    const uint32_t mask = left > 1 ? 0xFFFFFFFF : left > 0 ? 0xFFFF : 0;
#pragma unroll
    for (Packet<kX>& packet : fragment) packet.words[i] &= mask;
  }
  keep_packed(fragment);  // or every thread would pay for this
}

template <DualPass kPass, DType kX>
__device__ __forceinline__ void quantize(const DualJob& job, TileIndex index, DualTile& tile,
                                         DualFragment<kX>& result) {
  keep_packed(result);
  __syncthreads();
  run_pass<kPass>(job, DualPlace(job.problem, job.geometry, index), tile, result);
}

template <DualPass kPass, DType kX>
__device__ __forceinline__ void quantize_staged(const DualJob& job, TileIndex index, DualTile& tile,
                                                const StagedTile<kX>& result, int cols) {
  DualFragment<kX> values;
#pragma unroll
  for (int i = 0; i < kPacketSize; ++i) values[i] = result[i][threadIdx.x];
  clear_from(cols, values);
  quantize<kPass>(job, index, tile, values);
}

template <DType kX, bool kIsBackward, DualPass kPass>
__global__ void __launch_bounds__(kDualThreads, kIsBackward ? 2 : kDualBlocks)
    swiglu_dual_kernel(const __grid_constant__ SwigluParams params) {
  extern __shared__ __align__(kVectorBytes) uint8_t shared_bytes[];
  auto* staged = reinterpret_cast<StagedTile<kX>*>(shared_bytes);
  const SwigluProblem& problem = params.problem;
  ptx::let_next_kernel_start();
  const TileIndex index = tile_of_block<kPass>(params.tiles);
  ptx::wait_for_earlier_kernels();
  const DualPlace place(params.jobs[0].problem, params.jobs[0].geometry, index);
  if (kPass == DualPass::find_amax && place.is_empty()) return;
  place.stage(staged[0], problem.gate);
  place.stage(staged[1], problem.up);
  if constexpr (kIsBackward) place.stage(staged[2], problem.grad);
  ptx::cp_async_commit();
  const int32_t row = place.own_row();
  const float own_weight = row >= 0 ? problem.weight_of(row) : 1.0F;
  const int cols = place.own_cols(problem.gate);
  ptx::cp_async_wait<0>();

  DualFragment<kX> values{};
  if (place.warp_has_rows()) {  // or else all that it has staged is zeros
    float terms[kPacketSize];
#pragma unroll
    for (int i = 0; i < kPacketSize; ++i) {
      const float weight = DualPlace::of_row(i, own_weight);
      Packet<kX> up = staged[1][i][threadIdx.x];
      values[i] = staged[0][i][threadIdx.x];
      if constexpr (kIsBackward) {
        Packet<kX> grad = staged[2][i][threadIdx.x];
        terms[i] = backward(values[i], up, grad, weight);
        staged[1][i][threadIdx.x] = up;
        staged[2][i][threadIdx.x] = grad;
      } else {
        forward(values[i], up, weight);
      }
    }
    if (kIsBackward && kPass != DualPass::find_amax && problem.is_merged()) {
      const float term =
          reduce_lanes(terms, kDualFragments, [](float a, float b) { return a + b; });
      if (row >= 0 && DualTile::fragment_col() < kPacketSize) {
        problem.weight_terms[index.n * problem.gate.rows + row] = term;
      }
    }
  }

  static_assert(sizeof(DualTile) <= sizeof *staged);
  auto& tile = *reinterpret_cast<DualTile*>(shared_bytes);
  clear_from(cols, values);
  quantize<kPass>(params.jobs[0], index, tile, values);
  if constexpr (kIsBackward) {
    TileIndex of_up = index;
    if (problem.is_merged()) of_up.n += problem.tiles();
    quantize_staged<kPass>(params.jobs[1], of_up, tile, staged[2], cols);
    if (problem.recomputes()) quantize_staged<kPass>(params.jobs[2], index, tile, staged[1], cols);
  }
}

template <DType kX, bool kIsBackward>
void run(const SwigluProblem& problem, const DeviceInfo& device, Runtime& runtime) {
  DualJob jobs[]{DualJob(problem.results[0]), DualJob(problem.results[1])};
  const DualOrder tiles(
      prepare(std::span(jobs, problem.result_count()), problem.gate.cols, device, runtime),
      DualOrder::Way::along_rows);
  const LaunchShape shape{.blocks = tiles.size(),
                          .threads = kDualThreads,
                          .shared_bytes = (kIsBackward ? 3 : 2) * int{sizeof(StagedTile<kX>)},
                          .starts_early = device.runs_sm90};
  const SwigluParams params{.problem = problem,
                            .jobs = {jobs[0], jobs[problem.is_merged() ? 0 : 1], jobs[1]},
                            .tiles = tiles};
  launch_passes(jobs[0], [&]<DualPass kPass>() {
    launch_large<swiglu_dual_kernel<kX, kIsBackward, kPass>>(shape, runtime, params);
  });
}

template <DType kX>
void run(const SwigluProblem& problem, const DeviceInfo& device, Runtime& runtime) {
  problem.grad.data != nullptr ? run<kX, true>(problem, device, runtime)
                               : run<kX, false>(problem, device, runtime);
}

}  // namespace

void quantize_dual(const SwigluProblem& problem, const DeviceInfo& device, Runtime& runtime) {
  problem.gate.dtype == DType::bf16 ? run<DType::bf16>(problem, device, runtime)
                                    : run<DType::f16>(problem, device, runtime);
}

}  // namespace mirgemm::gpu
