// activation(x) * up + residual on a GPU, rounded to a float type or quantized.
//
// The quantizing kernel reads each operand once, and holds float32 results in registers until it
// knows their scale. A row's amax takes one __syncthreads, and with few rows a ClusterMax. Block
// scales take only shuffles.
#include "epilogue/activation.h"
#include "epilogue/store.cuh"
#include "ptx/grid_dependency.cuh"
#include "quantize/cluster_max.cuh"
#include "quantize/fused.h"
#include "quantize/row_encoder.cuh"
#include "quantize/side_operand.cuh"

namespace mirgemm::gpu {
namespace {

constexpr int kEvaluateThreads = 256;

__device__ void activate(const Gating& gating, Floats& values) {
  if (gating.clamp.exists()) {
#pragma unroll
    for (float& value : values) value = gating.clamp.of_gate(value);
  }
  epilogue::activate_all(gating.activation, values);
}

__device__ void multiply(const Gating& gating, Floats& values, Floats& up) {
  if (gating.clamp.exists()) {
#pragma unroll
    for (float& value : up) value = gating.clamp.of_up(value);
  }
  combine(values, Packet<DType::f32>::encode(up), Times{});
}

// Sorts two neighbouring packets of a 16-bit type into their even and their odd elements.
template <DType kX>
__device__ void unzip(Packet<kX>& first, Packet<kX>& second) {
  constexpr int kWords = kPacketSize / 2;
  const Packet<kX> zipped[]{first, second};
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    const uint32_t* pairs = zipped[2 * i / kWords].words + (2 * i % kWords);
    first.words[i] = __byte_perm(pairs[0], pairs[1], 0x5410);
    second.words[i] = __byte_perm(pairs[0], pairs[1], 0x7632);
  }
}

// A thread for each packet.
__global__ void __launch_bounds__(kEvaluateThreads)
    gating_kernel(const __grid_constant__ Gating gating, const Output y, uint32_t row_packets) {
  ptx::let_next_kernel_start();
  const uint64_t packet = (uint64_t{blockIdx.x} * kEvaluateThreads) + threadIdx.x;
  const int64_t row = packet / row_packets;
  const int64_t col = (packet - (row * row_packets)) * kPacketSize;
  const auto count = static_cast<int>(gating.x.cols - col);
  ptx::wait_for_earlier_kernels();
  if (row >= gating.x.rows || gating.leaves_out(row)) return;

  const FloatPacket x = FloatPacket::load(gating.x, row, col, count);
  const FloatPacket up = FloatPacket::load(gating.up, row, col, count);
  const FloatPacket residual = FloatPacket::load(gating.residual, row, col, count);
  Floats values;
  Floats factors;
  x.decode(gating.x.dtype, values);
  up.decode(gating.up.dtype, factors);
  activate(gating, values);
  if (gating.up.data != nullptr) multiply(gating, values, factors);
  if (gating.residual.data != nullptr) combine(values, residual, gating.residual.dtype, Plus{});
  epilogue::round_and_store(y, (row * gating.x.cols) + col, values, count);
}

// x has dense rows, or else its elements and up's alternate.
template <DType kX, int kPackets>
__global__ void __launch_bounds__(kMostTeamThreads)
    gated_quantize_kernel(const __grid_constant__ Gating gating,
                          const __grid_constant__ Fp8Output out, const RowSplit split) {
  __shared__ ClusterMax cluster_max;
  ptx::let_next_kernel_start();
  if (split.is_cluster) cluster_max.set_up(split.parts);
  const RowShare share = split.share(blockIdx.x, threadIdx.x);
  const bool has_up = gating.up.data != nullptr;
  const Packet<kX>* x_row = packets_of_row<kX>(gating.x, share.row);
  const bool is_interleaved = gating.x.col_stride != 1;
  const Packet<kX>* up_row = is_interleaved ? x_row + 1 : packets_of_row<kX>(gating.up, share.row);
  SideOperand<kPackets> residual(gating.residual, share.row, share);
  ptx::wait_for_earlier_kernels();
  if (gating.leaves_out(share.row)) return;

  // Products have just written these, so what is read from memory must not push the rest from L2.
  Packet<kX> x[kPackets]{};
  Packet<kX> up[kPackets]{};
#pragma unroll
  for (int i = 0; i < kPackets; ++i) {
    if (!share.has(i)) continue;
    const uint32_t packet = share.packet(i) * (is_interleaved ? 2 : 1);
    x[i] = Packet<kX>::template load_whole</*kLastUse=*/true>(x_row + packet);
    if (has_up) up[i] = Packet<kX>::template load_whole</*kLastUse=*/true>(up_row + packet);
  }
  residual.start_loading();

  Floats values[kPackets];
#pragma unroll
  for (int i = 0; i < kPackets; ++i) {
    if (is_interleaved) unzip(x[i], up[i]);
    x[i].decode(values[i]);
    activate(gating, values[i]);
    if (!has_up) continue;
    Floats factors;
    up[i].decode(factors);
    multiply(gating, values[i], factors);
  }
  residual.apply(values, Plus{});

  encode_share(values, share, split, out, [&](float amax) {
    amax = block_max(amax);
    return split.is_cluster ? cluster_max.of(amax, share.part, split.parts) : amax;
  });
}

// Whether x and up are the even and the odd columns of one 16-bit matrix with aligned rows.
bool are_interleaved(const Matrix& x, const Matrix& up) {
  Matrix odd = x;
  odd.data = x.row_data(0) + bytes_of(x.dtype);
  return x.dtype != DType::f32 && x.col_stride == 2 && x.has_rows_on(kVectorBytes) && up == odd;
}

template <DType kX>
auto gated_kernel_for(const RowSplit& split) {
  return split.thread_packets == 1 ? gated_quantize_kernel<kX, 1>
                                   : gated_quantize_kernel<kX, kPacketsPerThread>;
}

}  // namespace

void evaluate(const Gating& gating, const Output& y, const DeviceInfo& device, Runtime& runtime) {
  const int64_t row_packets = ceil_div(gating.x.cols, kPacketSize);
  const LaunchShape shape{.blocks = ceil_div(gating.x.rows * row_packets, kEvaluateThreads),
                          .threads = kEvaluateThreads,
                          .starts_early = device.runs_sm90};
  launch(gating_kernel, shape, runtime, gating, y, static_cast<uint32_t>(row_packets));
}

bool try_quantize(const Gating& gating, const Fp8Output& out, const DeviceInfo& device,
                  Runtime& runtime) {
  const Matrix& x = gating.x;
  if (!are_16_bit_twins(x, gating.up) && !are_interleaved(x, gating.up)) return false;
  if (!has_aligned_packets(gating.residual)) return false;
  const bool needs_row_amax = out.block_cols == kWhole && out.given.data == nullptr;
  const std::optional<RowSplit> split =
      split_rows(x.rows, x.cols, out.block_cols,
                 needs_row_amax ? RowReduction::amax : RowReduction::none, device);
  if (!split) return false;
  launch(x.dtype == DType::bf16 ? gated_kernel_for<DType::bf16>(*split)
                                : gated_kernel_for<DType::f16>(*split),
         launch_shape(*split, device), runtime, gating, out, *split);
  return true;
}

}  // namespace mirgemm::gpu
