// RMSNorm and LayerNorm on a GPU. A block takes one row.
//
// The quantizing kernel reads the row once, and holds it in registers as float32. It has one
// __syncthreads for the mean of a LayerNorm, one for the mean square, and one for a row's amax.
// Each has shared memory of its own, so none needs a second barrier.
#include "epilogue/store.cuh"
#include "ptx/grid_dependency.cuh"
#include "quantize/fused.h"
#include "quantize/row_encoder.cuh"
#include "quantize/side_operand.cuh"

namespace mirgemm::gpu {
namespace {

__device__ float sum_of(const Floats& values) {
  float sum = 0;
#pragma unroll
  for (const float value : values) sum += value;
  return sum;
}

__device__ float sum_of_squares(const Floats& values) {
  float sum = 0;
#pragma unroll
  for (const float value : values) sum = fmaf(value, value, sum);
  return sum;
}

// The variance is taken around the mean, as the mean square less the squared mean would cancel.
// Values from `count` on are padding, and stay zeros.
__device__ void centre(Floats& values, float mean, int count) {
#pragma unroll
  for (int j = 0; j < kPacketSize; ++j) values[j] = j < count ? values[j] - mean : 0;
}

__device__ float inverse_deviation(const Normalization& problem, float squares, float per_col) {
  return rsqrtf(fmaf(squares, per_col, problem.eps));
}

__device__ void scale(Floats& values, float factor) {
#pragma unroll
  for (float& value : values) value = Times{}(value, factor);
}

struct TimesWeight {
  float offset;

  __device__ float operator()(float value, float weight) const {
    return Times{}(value, weight + offset);
  }
};

template <typename Op>
__device__ void apply(Floats& values, const Matrix& operand, int64_t row, int64_t col, int count,
                      Op op) {
  if (operand.data == nullptr) return;
  combine(values, FloatPacket::load(operand, row, col, count), operand.dtype, op);
}

// For any operands. It reads a row in each of its passes, mostly from the caches.
__global__ void __launch_bounds__(kMostTeamThreads)
    norm_kernel(const __grid_constant__ Normalization problem, const Output y) {
  __shared__ BlockSum<1> sums[2];
  ptx::let_next_kernel_start();
  const int64_t row = blockIdx.x;
  const int64_t cols = problem.x.cols;
  Matrix x = problem.x;
  const auto for_each_packet = [&](auto visit) {
    for (int64_t col = threadIdx.x * kPacketSize; col < cols; col += blockDim.x * kPacketSize) {
      const auto count = static_cast<int>(cols - col);
      Floats values;
      FloatPacket::load(x, row, col, count).decode(x.dtype, values);
      visit(values, col, count);
    }
  };
  ptx::wait_for_earlier_kernels();

  if (problem.residual.data != nullptr) {
    for_each_packet([&](Floats& values, int64_t col, int count) {
      apply(values, problem.residual, row, col, count, Plus{});
      epilogue::round_and_store(problem.sum, (row * cols) + col, values, count);
    });
    // From here on, each thread reads back what it has written itself.
    x.data = problem.sum.data;
    x.row_stride = cols;
    x.col_stride = 1;
  }

  float mean = 0;
  if (problem.norm == Norm::layer) {
    for_each_packet([&](Floats& values, int64_t, int) { mean += sum_of(values); });
    mean = sums[0].of({mean}) / cols;
  }
  float squares = 0;
  for_each_packet([&](Floats& values, int64_t, int count) {
    centre(values, mean, count);
    squares += sum_of_squares(values);
  });
  const float inverse = inverse_deviation(problem, sums[1].of({squares}), 1.0F / cols);

  const uint32_t batch = blockIdx.x / problem.batch_rows;
  for_each_packet([&](Floats& values, int64_t col, int count) {
    centre(values, mean, count);
    scale(values, inverse);
    apply(values, problem.weight, batch, col, count, TimesWeight{problem.weight_offset});
    apply(values, problem.bias, batch, col, count, Plus{});
    epilogue::round_and_store(y, (row * cols) + col, values, count);
  });
}

// It has the bits of a sum in float32 that is then rounded.
template <DType kX>
__device__ Packet<kX> add(Packet<kX> x, const Packet<kX>& residual) {
  using Pair = std::conditional_t<kX == DType::bf16, __nv_bfloat162, __half2>;
#pragma unroll
  for (int j = 0; j < kPacketSize / 2; ++j) {
    x.words[j] = ptx::bit_cast<uint32_t>(
        __hadd2(ptx::bit_cast<Pair>(x.words[j]), ptx::bit_cast<Pair>(residual.words[j])));
  }
  return x;
}

// What the host works out for the quantizing kernel.
struct NormLaunch {
  RowSplit split;
  Divisor batch_rows;
  float per_col;  // 1 / cols
};

template <DType kX, int kPackets>
__global__ void __launch_bounds__(kMostTeamThreads)
    norm_quantize_kernel(const __grid_constant__ Normalization problem,
                         const __grid_constant__ Fp8Output out, const NormLaunch launch) {
  __shared__ BlockSum<kPackets> sums[2];
  ptx::let_next_kernel_start();
  const RowShare share = launch.split.share(blockIdx.x, threadIdx.x);
  const uint32_t batch = share.row / launch.batch_rows;
  const bool has_residual = problem.residual.data != nullptr;
  const Packet<kX>* x_row = packets_of_row<kX>(problem.x, share.row);
  const Packet<kX>* residual_row = packets_of_row<kX>(problem.residual, share.row);
  SideOperand<kPackets> weight(problem.weight, batch, share);
  SideOperand<kPackets> bias(problem.bias, batch, share);
  weight.prefetch();
  bias.prefetch();
  ptx::wait_for_earlier_kernels_with(problem, out);

  Packet<kX> x[kPackets]{};
  Packet<kX> residual[kPackets]{};
#pragma unroll
  for (int i = 0; i < kPackets; ++i) {
    if (!share.has(i)) continue;
    if (has_residual) {  // the sum takes the place of both, in L2 as well
      x[i] = Packet<kX>::template load_whole</*kLastUse=*/true>(x_row + share.packet(i));
      residual[i] =
          Packet<kX>::template load_whole</*kLastUse=*/true>(residual_row + share.packet(i));
    } else {
      x[i] = x_row[share.packet(i)];
    }
  }
  weight.start_loading();
  bias.start_loading();

  auto* sum_row =
      static_cast<Packet<kX>*>(problem.sum.data) + (size_t{share.row} * share.row_packets);
  Floats values[kPackets];
#pragma unroll
  for (int i = 0; i < kPackets; ++i) {
    if (has_residual && share.has(i)) sum_row[share.packet(i)] = x[i] = add(x[i], residual[i]);
    x[i].decode(values[i]);
  }

  float terms[kPackets];
  if (problem.norm == Norm::layer) {
#pragma unroll
    for (int i = 0; i < kPackets; ++i) terms[i] = sum_of(values[i]);
    const float mean = sums[0].of(terms) / (share.row_packets * kPacketSize);
#pragma unroll
    for (int i = 0; i < kPackets; ++i) centre(values[i], mean, share.has(i) ? kPacketSize : 0);
  }
#pragma unroll
  for (int i = 0; i < kPackets; ++i) terms[i] = sum_of_squares(values[i]);
  const float inverse = inverse_deviation(problem, sums[1].of(terms), launch.per_col);

#pragma unroll
  for (Floats& packet : values) scale(packet, inverse);
  weight.apply(values, TimesWeight{problem.weight_offset});
  bias.apply(values, Plus{});
  encode_share(values, share, launch.split, out, [](float amax) { return block_max(amax); });
}

template <DType kX>
auto norm_kernel_for(const RowSplit& split) {
  return split.thread_packets == 1 ? norm_quantize_kernel<kX, 1>
                                   : norm_quantize_kernel<kX, kPacketsPerThread>;
}

}  // namespace

void evaluate(const Normalization& normalization, const Output& y, const DeviceInfo& device,
              Runtime& runtime) {
  // The threads depend on the row's length alone, as they settle the order of its sums.
  const int64_t wanted = ceil_div(normalization.x.cols, kPacketSize * kPacketsPerThread);
  const auto threads = std::min<int64_t>(round_up(wanted, kWarpThreads), kMostTeamThreads);
  const LaunchShape shape{.blocks = normalization.x.rows,
                          .threads = static_cast<int>(threads),
                          .starts_early = device.runs_sm90};
  launch(norm_kernel, shape, runtime, normalization, y);
}

bool try_quantize(const Normalization& normalization, const Fp8Output& out,
                  const DeviceInfo& device, Runtime& runtime) {
  const Matrix& x = normalization.x;
  if (!are_16_bit_twins(x, normalization.residual) || !has_aligned_packets(normalization.weight) ||
      !has_aligned_packets(normalization.bias)) {
    return false;
  }
  const std::optional<RowSplit> split =
      split_rows(x.rows, x.cols, out.block_cols, RowReduction::sums, device);
  if (!split) return false;
  launch(x.dtype == DType::bf16 ? norm_kernel_for<DType::bf16>(*split)
                                : norm_kernel_for<DType::f16>(*split),
         launch_shape(*split, device), runtime, normalization, out,
         {.split = *split,
          .batch_rows = Divisor(normalization.batch_rows),
          .per_col = 1.0F / static_cast<float>(x.cols)});
  return true;
}

}  // namespace mirgemm::gpu
