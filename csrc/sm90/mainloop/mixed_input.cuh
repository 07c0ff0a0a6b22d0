// The mainloop for a 16-bit x and an FP8 w. Each thread converts its weights in registers, from
// where wgmma takes them as operand A.
//
// A warp cannot queue wgmmas that read its registers, so it works between them. After starting one,
// it fetches the weights of the third to come, and converts those of the second, into the registers
// that the last but one has left.
//
// 16-bit tensor cores accumulate with all of float32's bits. Unless scales make it promote, a warp
// therefore never waits for its newest wgmma until the tile ends.
//
// Without repacking, each load from shared memory brings a thread only two weights, and their exact
// conversion to bfloat16 takes four more instructions. The wgmmas of more than about 100 rows of x
// hide that. With fewer, widening.cuh is faster.
#pragma once

#include "sm90/mainloop/promoting_swap_ab.cuh"
#include "sm90/mainloop/transposed_weight_reader.cuh"
#include "sm90/mainloop/weight_reader.cuh"

namespace mirgemm::sm90 {

template <typename Producer, typename Scales, Scaling kScaling>
class MixedInputMainloop : public MainloopBase<Scales> {
  using Shape = typename Producer::Shape;
  using Accumulators = typename Shape::Accumulators;
  using StepScales = typename Scales::StepScales;
  using Weights = std::conditional_t<Shape::kWIsTransposed, TransposedWeightReader<Producer>,
                                     WeightReader<Producer>>;
  using RawFragment = typename Weights::Raw;

  static constexpr bool kPromotes = kScaling == Scaling::k_loop;
  static constexpr bool kScalesOperand = kScaling == Scaling::operand;

 public:
  static constexpr bool kIsBankSensitive = kPromotes;

  __device__ MixedInputMainloop(const Params& params, Shared<Producer> stages,
                                typename MainloopBase<Scales>::State& state, uint32_t warp)
      : stages_(params, stages, warp),
        scales_(state.scales, warp),
        weights_(stages.buffers, warp) {}

  __device__ void run(Accumulators& acc, const WorkTile& tile) {
    constexpr int kConvertAhead = 2;
    constexpr int kFetchAhead = 3;
    constexpr int kFragments = 4;

    const uint32_t steps = tile.k_steps();
    if (steps == 0) return;
    ptx::Fragment fragments[kFragments];
    StepScales scales;
    if constexpr (kScalesOperand) scales = scales_.read(0, steps, NotComputed{});
#pragma unroll
    for (int i = 0; i < kConvertAhead; ++i) {
      fragments[i] = convert(weights_.fetch(stages_.stage(), i), scales, i);
    }
    RawFragment raw = weights_.fetch(stages_.stage(), kConvertAhead);

    uint32_t last_stage = 0;
#pragma unroll 1
    for (uint32_t step = 0; step < steps; ++step) {
      const uint32_t stage = stages_.stage();
      const ptx::TileDescriptor x = stages_.b();
      Accumulators partials[Scales::kChunks];
#pragma unroll
      for (int i = 0; i < kStepWgmmas; ++i) {
        ptx::wgmma_fence();
        ptx::wgmma<Shape::kM, Shape::kXType>(kPromotes ? partials[i / kChunkWgmmas] : acc,
                                             fragments[i % kFragments], stages_.x_slice(x, i),
                                             !kPromotes || i % kChunkWgmmas > 0);
        ptx::wgmma_commit();
        if (i + kFetchAhead == kStepWgmmas) stages_.move_to_next();
        if (i + kConvertAhead == kStepWgmmas) {
          // From here on, the weights that are converted are the next step's.
          const uint32_t scaled_step = kScalesOperand ? step + 1 : step;
          if (Scales::StepReader::kReadsBeyond || scaled_step < steps) {
            scales = scales_.read(scaled_step, steps, NotComputed{});
          }
        }
        ptx::wgmma_wait<kFragments - kConvertAhead>();
        if (!kPromotes && i + 1 == kFragments - kConvertAhead && step > 0) {
          stages_.release(last_stage);
        }
        const RawFragment next = weights_.fetch(stages_.stage(), (i + kFetchAhead) % kStepWgmmas);
        fragments[(i + kConvertAhead) % kFragments] =
            convert(raw, scales, (i + kConvertAhead) % kStepWgmmas);
        raw = next;
      }
      if constexpr (kPromotes) {
        ptx::wgmma_wait<0>();
        stages_.release(stage);
        promote_step(acc, partials, scales);
      }
      last_stage = stage;
    }
    if constexpr (!kPromotes) {
      ptx::wgmma_wait(acc);
      stages_.release(last_stage);
    }
  }

 private:
  static constexpr int kStepWgmmas = Shape::kK * bytes_of(Shape::kXType) / ptx::kWgmmaRowBytes;
  static constexpr int kChunkWgmmas = kStepWgmmas / Scales::kChunks;

  // For a step's i-th wgmma.
  __device__ static ptx::Fragment convert(const RawFragment& raw, const StepScales& scales, int i) {
    return Weights::template convert<kScalesOperand>(raw, scales.of_weights(i / kChunkWgmmas));
  }

  StageReader<Producer> stages_;
  typename Scales::StepReader scales_;
  Weights weights_;
};

}  // namespace mirgemm::sm90
