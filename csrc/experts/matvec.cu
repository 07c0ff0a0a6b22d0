// A product of an expert block for a few tokens, as one matrix-vector product for each choice.
//
// A block takes 16 rows of the chosen expert's weights, and its warps take batches of K steps
// in turn. Weights go from memory straight to registers, and thousands of blocks keep enough of
// them in flight. Each block quantizes its row of x for itself, while its first weights arrive.
// Shared memory holds each warp's sums; after one __syncthreads they are added in a fixed order.
//
// A few tokens seldom share an expert, and the gaps between the five launches of a sorted block
// would be half of their time. So their choices are not sorted.
#include <algorithm>
#include <functional>

#include "cuda/launch.h"
#include "cuda/packet.cuh"
#include "cuda/scale_reader.h"
#include "epilogue/activation.h"
#include "epilogue/scale_bias.h"
#include "experts/experts.h"
#include "ptx/grid_dependency.cuh"
#include "ptx/load.cuh"
#include "ptx/mma.cuh"
#include "quantize/reduce.cuh"

namespace mirgemm::gpu {
namespace {

constexpr int kMostWarps = 4;
constexpr int kSmWarps = 24;  // that the registers have room for
constexpr int kBatchSteps = 2;
constexpr int kBatchK = kBatchSteps * kMatvecStepK;

// In mma.sync, a quad of lanes has a top and a bottom row of w, and one column of x.
constexpr int kQuadLanes = 4;
constexpr int kQuads = ptx::kWarpSize / kQuadLanes;
constexpr int kQuadK = kQuadLanes * kVectorBytes;  // that a quad loads from a row at once

struct Params {
  Matvec call;
  ScaleReader given_scale;
  ScaleReader loop_scale;
  ScaleReader epilogue_scale;
  ScaleReader bias;
  uint32_t cols;   // of y
  uint32_t tiles;  // of one choice
  Divisor by_tiles;
};

template <DType kX, bool kQuantizes>
class MatvecBlock {
 public:
  __device__ MatvecBlock(const Params& params, uint32_t choice, uint32_t tile, uint32_t expert)
      : params_(params), call_(params.call), choice_(choice), expert_(expert) {
    col_ = tile * (is_gated() ? kQuads : 2 * kQuads) + quad_;
    const uint32_t col = min(col_, params.cols - 1);  // spare rows repeat the last
    const bool is_interleaved = call_.gate == GateLayout::interleaved;
    top_ = is_interleaved ? 2 * col : col;
    down_ = is_interleaved ? 1 : (is_gated() ? params.cols : min(kQuads, params.cols - 1 - col));
  }

  __device__ void run() const {
    const RawScales<1> scale = params_.epilogue_scale.fetch(expert_, own_row());
    const RawScales<1> bias = params_.bias.fetch(expert_, own_row());
    float x_scale = 1.0F;
    float2 sums{};
    uint32_t k = warp_ * kBatchK;
#pragma unroll 1
    do {
      const Weights weights = load_weights(k);
      if (k == warp_ * kBatchK) {
        if (!call_.is_first()) ptx::wait_for_earlier_kernels();
        x_scale = row_scale();
      }
      multiply(sums, weights, k, x_scale);
      k += warps() * kBatchK;
    } while (k < size_k());

    __shared__ float shares[kQuads][2][kMostWarps];
    const float share = reduce_lanes({sums.x, sums.y}, kQuadLanes, std::plus{});
    if (member_ < 2) shares[quad_][member_][warp_] = share;
    __syncthreads();
    if (warp_ > 0) return;
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < kMostWarps; ++warp) {
      if (warp < warps()) sum += shares[quad_][member_ % 2][warp];
    }
    finish(epilogue::ScaleBias::apply(sum, params_.epilogue_scale.decode(scale),
                                      x_scale * input_weight(), params_.bias.decode(bias)));
  }

 private:
  // float16 holds every FP8 value, and is the cheapest type to widen them to.
  static constexpr DType kMmaType = kQuantizes ? DType::f16 : kX;
  static constexpr int kStepLoads = kMatvecStepK / kQuadK;
  static constexpr int kMmaValues = 4;  // of a row, that one lane gives one mma

  using Run = Packet<DType::e4m3, kVectorBytes>;
  using Values = Packet<kX, kMmaValues>;

  // A lane's share of a batch. The last index is 0 for the top row, and 1 for the bottom one.
  struct Weights {
    Run runs[kBatchSteps][kStepLoads][2];
    RawScales<1> scale;  // of its own row, in step member / 2
  };
  static_assert(2 * kBatchSteps == kQuadLanes);

  __device__ static uint32_t warps() { return blockDim.x / ptx::kWarpSize; }
  __device__ bool is_gated() const { return call_.gate != GateLayout::none; }
  __device__ uint32_t size_k() const { return static_cast<uint32_t>(call_.x.cols); }
  __device__ uint32_t token() const { return choice_ / call_.choices.by_top_k; }
  __device__ const uint8_t* x() const {
    return call_.x.row_data(call_.is_first() ? token() : choice_);
  }

  // The row whose scales and bias this lane fetches for its quad.
  __device__ uint32_t own_row() const { return top_ + member_ % 2 * down_; }

  __device__ static float from_member(float value, int member) {
    return __shfl_sync(ptx::kAllLanes, value, member, kQuadLanes);
  }

  // Zeros beyond K.
  __device__ Weights load_weights(uint32_t first_k) const {
    const Matrix w = call_.w.values_of(expert_);
    const uint32_t own_k = first_k + member_ * kVectorBytes;
    Weights weights{};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint8_t* own = w.row_data(top_ + half * down_) + own_k;
#pragma unroll
      for (int i = 0; i < kBatchSteps * kStepLoads; ++i) {
        if (own_k + i * kQuadK >= size_k()) continue;
        weights.runs[i / kStepLoads][i % kStepLoads][half] =
            ptx::bit_cast<Run>(ptx::load_streaming(own + i * kQuadK));
      }
    }
    const uint32_t scale_k = min(first_k + member_ / 2 * kMatvecStepK, size_k() - 1);
    weights.scale = params_.loop_scale.fetch(expert_, own_row(), scale_k);
    return weights;
  }

  // 1, unless the whole row of x has one scale. For all threads.
  __device__ float row_scale() const {
    if (!kQuantizes || call_.act_quant == ActQuant::group) return 1.0F;
    if (call_.act_quant == ActQuant::given) return params_.given_scale.at(expert_, 0);
    const auto* packets = reinterpret_cast<const Packet<kX>*>(x());
    float amax = 0;
#pragma unroll 2
    for (uint32_t i = threadIdx.x; i < size_k() / kPacketSize; i += blockDim.x) {
      amax = fmaxf(amax, Packet<kX>(packets[i]).amax());
    }
    return call_.rule.scale(block_max(amax));
  }

  // A step takes eight mmas, and an mma has eight columns. Quad i gives its values of x to mma i,
  // and zeros to the others. So each value is quantized by one lane only, and needs no exchange.
  __device__ void multiply(float2& sums, const Weights& weights, uint32_t first_k,
                           float x_scale) const {
    const uint32_t own_k = first_k + quad_ / kQuadLanes * kQuadK + member_ * kVectorBytes +
                           quad_ % kQuadLanes * kMmaValues;
    Values values[kBatchSteps]{};
    const auto exists = [&](int step) { return own_k + step * kMatvecStepK < size_k(); };
#pragma unroll
    for (int step = 0; step < kBatchSteps; ++step) {
      const auto* row = reinterpret_cast<const Values*>(x());
      if (exists(step)) values[step] = row[(own_k + step * kMatvecStepK) / kMmaValues];
    }
    const float w_scale = params_.loop_scale.decode(weights.scale);

#pragma unroll
    for (int step = 0; step < kBatchSteps; ++step) {
      uint2 own{values[step].words[0], values[step].words[1]};
      float step_scale = 1.0F;
      if constexpr (kQuantizes) {
        const bool has_groups = call_.act_quant == ActQuant::group;
        if (has_groups) step_scale = call_.rule.scale(warp_max(values[step].amax()));
        const float inverse = exists(step) ? 1.0F / (has_groups ? step_scale : x_scale) : 0;
        own = widened(values[step].template quantized<DType::e4m3>(inverse).words[0]);
      }
      float2 top{};
      float2 bottom{};
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        const Run(&rows)[2] = weights.runs[step][i / kQuadLanes];
        ptx::mma<kMmaType>(top, bottom, widened(rows[0].words[i % kQuadLanes]),
                           widened(rows[1].words[i % kQuadLanes]), i == quad_ ? own : uint2{});
      }
      sums.x += (top.x + top.y) * (step_scale * from_member(w_scale, 2 * step));
      sums.y += (bottom.x + bottom.y) * (step_scale * from_member(w_scale, 2 * step + 1));
    }
  }

  __device__ static uint2 widened(uint32_t codes) {
    return ptx::widen_four<DType::e4m3, kMmaType>(codes);
  }

  __device__ float input_weight() const {
    if (call_.weights.data == nullptr) return 1.0F;
    return call_.weights.at(token(), choice_ - token() * call_.choices.top_k);
  }

  // Takes the product with the lane's own row. For a whole warp.
  __device__ void finish(float product) const {
    const float up = from_member(product, 1);
    float value[]{call_.clamp.of_gate(product)};
    epilogue::activate_all(call_.activation, value);
    if (is_gated()) value[0] *= call_.clamp.of_up(up);
    const uint32_t col = col_ + member_ * kQuads;
    if (member_ < (is_gated() ? 1 : 2) && col < params_.cols) {
      store_float(call_.y, kX, int64_t{choice_} * params_.cols + col, value[0]);
    }
  }

  const Params& params_;
  const Matvec& call_;
  const uint32_t choice_;
  const uint32_t expert_;
  const uint32_t warp_ = threadIdx.x / ptx::kWarpSize;
  const uint32_t quad_ = ptx::lane_index() / kQuadLanes;
  const uint32_t member_ = ptx::lane_index() % kQuadLanes;
  uint32_t col_;   // of y, that the top row belongs to
  uint32_t top_;   // among the rows of w
  uint32_t down_;  // from there to the bottom row, which in a gated product is up's
};

// The first product lets the second start only once all earlier kernels have ended. The second may
// therefore read anything but its x at once, and has its weights on their way before it waits.
template <DType kX, bool kQuantizes>
__global__ void __launch_bounds__(kMostWarps* ptx::kWarpSize, kSmWarps / kMostWarps)
    matvec_kernel(const __grid_constant__ Params params) {
  const Matvec& call = params.call;
  const uint32_t choice = blockIdx.x / params.by_tiles;
  const uint32_t tile = blockIdx.x - choice * params.tiles;
  if (call.is_first()) ptx::wait_for_earlier_kernels_with(params);
  ptx::let_next_kernel_start();

  const uint32_t expert = call.choices.expert_of(call.choices.id(choice));
  if (call.is_first() && tile == 0 && threadIdx.x == 0) {
    call.rows[choice] = expert == kNoExpert ? kNoRow : static_cast<int32_t>(choice);
  }
  // It has to wait all the same, or the next kernel might not wait for the first product.
  if (expert == kNoExpert) return ptx::wait_for_earlier_kernels();
  MatvecBlock<kX, kQuantizes>(params, choice, tile, expert).run();
}

template <DType kX>
auto kernel_for(ActQuant act_quant) {
  return act_quant == ActQuant::none ? matvec_kernel<kX, false> : matvec_kernel<kX, true>;
}

}  // namespace

void matvec(const Matvec& call, const DeviceInfo& device, Runtime& runtime) {
  const int64_t rows = call.w.values.rows;
  const auto tiles = static_cast<uint32_t>(ceil_div(rows, 2 * kQuads));
  const Params params{
      .call = call,
      .given_scale = ScaleReader(call.given_scale, /*matrix_rows=*/1),
      .loop_scale = ScaleReader(call.w.scale.loop_part(), rows),
      .epilogue_scale = ScaleReader(call.w.scale.epilogue_part(), rows),
      .bias = bias_reader(call.bias, rows),
      .cols = static_cast<uint32_t>(call.gate == GateLayout::none ? rows : rows / 2),
      .tiles = tiles,
      .by_tiles = Divisor(tiles)};
  const int64_t warps = std::min<int64_t>(ceil_div(call.x.cols, kBatchK), kMostWarps);
  const LaunchShape shape{.blocks = int64_t{call.choices.count()} * tiles,
                          .threads = static_cast<int>(warps) * ptx::kWarpSize,
                          .starts_early = device.runs_sm90};
  launch(call.x.dtype == DType::bf16 ? kernel_for<DType::bf16>(call.act_quant)
                                     : kernel_for<DType::f16>(call.act_quant),
         shape, runtime, params);
}

}  // namespace mirgemm::gpu
