// SwiGLU, or its two gradients, fused with quantize_dual. The results never reach memory as floats:
// where scales take two passes, computing them twice moves fewer bytes than storing them would.
//
// Registers could not hold all of a block's loads in flight, so each operand's tile is staged in
// shared memory, where a thread reads only what it has copied itself. After a __syncthreads the
// gate's memory becomes the DualTile, and up's gradient waits its turn where `grad` was.
#include "epilogue/swiglu.h"
#include "ptx/grid_dependency.cuh"
#include "quantize/dual.h"
#include "quantize/dual_passes.cuh"

namespace mirgemm::gpu {
namespace {

struct Params {
  Matrix gate;
  Matrix up;
  Matrix grad;
  DualJob jobs[2];
  TileOrder<> tiles;
};

template <DType kX>
__device__ void forward(Packet<kX>& gate, const Packet<kX>& up) {
#pragma unroll
  for (int i = 0; i < kPacketSize / 2; ++i) {
    const float2 gates = ptx::unpack<kX>(gate.words[i]);
    const float2 ups = ptx::unpack<kX>(up.words[i]);
    gate.words[i] = ptx::pack<kX>(epilogue::Swiglu(gates.x, ups.x).value(),
                                  epilogue::Swiglu(gates.y, ups.y).value());
  }
}

template <DType kX>
__device__ void backward(Packet<kX>& gate, Packet<kX>& up, const Packet<kX>& grad) {
#pragma unroll
  for (int i = 0; i < kPacketSize / 2; ++i) {
    const float2 gates = ptx::unpack<kX>(gate.words[i]);
    const float2 ups = ptx::unpack<kX>(up.words[i]);
    const float2 grads = ptx::unpack<kX>(grad.words[i]);
    const epilogue::Swiglu even(gates.x, ups.x);
    const epilogue::Swiglu odd(gates.y, ups.y);
    gate.words[i] = ptx::pack<kX>(even.grad_of_gate(grads.x), odd.grad_of_gate(grads.y));
    up.words[i] = ptx::pack<kX>(even.grad_of_up(grads.x), odd.grad_of_up(grads.y));
  }
}

template <DualPass kPass, DType kX>
__device__ __forceinline__ void quantize(const DualJob& job, TileIndex index, DualTile& tile,
                                         DualFragment<kX>& result) {
  const DualPlace place(job.problem, index);
  place.trim(result);
  keep_packed(result);
  __syncthreads();
  run_pass<kPass>(job, place, tile, result);
}

template <DType kX, bool kIsBackward, DualPass kPass>
__global__ void __launch_bounds__(kDualThreads, kIsBackward ? 2 : kDualBlocks)
    swiglu_dual_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(kVectorBytes) uint8_t shared_bytes[];
  auto* staged = reinterpret_cast<StagedTile<kX>*>(shared_bytes);
  ptx::let_next_kernel_start();
  const TileIndex index = tile_of_block<kPass>(params.tiles);
  const DualPlace place(params.jobs[0].problem, index);
  ptx::wait_for_earlier_kernels();
  place.stage(staged[0], params.gate);
  place.stage(staged[1], params.up);
  if constexpr (kIsBackward) place.stage(staged[2], params.grad);
  ptx::cp_async_commit();
  ptx::cp_async_wait<0>();

  DualFragment<kX> gate;
  DualFragment<kX> up;
#pragma unroll
  for (int i = 0; i < kPacketSize; ++i) {
    gate[i] = staged[0][i][threadIdx.x];
    up[i] = staged[1][i][threadIdx.x];
    kIsBackward ? backward(gate[i], up[i], staged[2][i][threadIdx.x]) : forward(gate[i], up[i]);
    if constexpr (kIsBackward) staged[2][i][threadIdx.x] = up[i];
  }

  static_assert(sizeof(DualTile) <= sizeof *staged);
  auto& tile = *reinterpret_cast<DualTile*>(shared_bytes);
  quantize<kPass>(params.jobs[0], index, tile, gate);
  if constexpr (kIsBackward) {
#pragma unroll
    for (int i = 0; i < kPacketSize; ++i) up[i] = staged[2][i][threadIdx.x];
    quantize<kPass>(params.jobs[1], index, tile, up);
  }
}

template <DType kX>
void run(const SwigluProblem& problem, const DeviceInfo& device, Runtime& runtime) {
  const Matrix& gate = problem.gate;
  const auto schedule = TileSchedule::cover(gate.rows, gate.cols, kDualSide, kDualSide);
  const int operands = problem.result_count() + 1;
  const LaunchShape shape{.blocks = schedule.count(),
                          .threads = kDualThreads,
                          .shared_bytes = operands * int{sizeof(StagedTile<kX>)},
                          .starts_early = device.runs_sm90};
  Params params{.gate = gate,
                .up = problem.up,
                .grad = problem.grad,
                .jobs = {{.problem = problem.results[0]}, {.problem = problem.results[1]}},
                .tiles = TileOrder(schedule)};
  const std::span jobs(params.jobs, problem.result_count());
  launch_passes(jobs, runtime, [&]<DualPass kPass>() {
    const auto kernel = problem.grad.data != nullptr ? swiglu_dual_kernel<kX, true, kPass>
                                                     : swiglu_dual_kernel<kX, false, kPass>;
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               shape.shared_bytes),
          "reserving shared memory");
    launch(kernel, shape, runtime, params);
  });
}

}  // namespace

void quantize_dual(const SwigluProblem& problem, const DeviceInfo& device, Runtime& runtime) {
  problem.gate.dtype == DType::bf16 ? run<DType::bf16>(problem, device, runtime)
                                    : run<DType::f16>(problem, device, runtime);
}

}  // namespace mirgemm::gpu
