// The consumers' K loop, with w as wgmma's 64-row operand.
#pragma once

#include "sm90/stage_reader.cuh"
#include "sm90/swap_ab/slab_reader.cuh"
#include "sm90/swap_ab/weight_reader.cuh"

namespace mirgemm::sm90::swap_ab {

template <typename C>
class MainLoop {
 public:
  using Accumulators = float[C::kAccumulators];  // laid out as ptx::wgmma's

  __device__ MainLoop(const Params& params, SharedMemory<C>& shared, uint32_t warp)
      : steps_(own_steps<C>(params).count),
        stages_(params, shared, warp),
        slabs_(params, shared, warp, steps_),
        weights_(shared, warp) {}

  // Adds the next tile's products to `sums`.
  __device__ void run(Accumulators& sums) {
    if (steps_ == 0) return;
    if constexpr (is_fp8(C::kXType)) {
      multiply_fp8(sums);
    } else {
      convert_and_multiply(sums);
    }
  }

 private:
  static constexpr int kWgmmas = C::kTileK * bytes_of(C::kXType) / ptx::kWgmmaRowBytes;  // a step
  static constexpr int kChunkWgmmas = kWgmmas / C::kChunks;

  using Partials = Accumulators[C::kChunks];

  // Both operands stay in shared memory, and every step is promoted, as in the straight kernel.
  __device__ void multiply_fp8(Accumulators& sums) {
#pragma unroll 1
    for (uint32_t step = 0; step < steps_; ++step) {
      const uint32_t slot = stages_.slot();
      Partials partials;
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < kWgmmas; ++i) {
        ptx::wgmma<C::kTileM, C::kWType, C::kXType>(partials[i / kChunkWgmmas],
                                                    stages_.w().moved(i * ptx::kWgmmaRowBytes),
                                                    x_part(stages_.x(), i), i % kChunkWgmmas > 0);
      }
      ptx::wgmma_commit();
      const Factors<C> factors = slabs_.read(step, slot);
      stages_.move_to_next();
      ptx::wgmma_wait<0>();
      stages_.release(slot);
      promote(sums, partials, factors);
    }
  }

  // A warp cannot queue wgmmas that read its registers, so it works between them. After starting
  // one it fetches the weights of the third to come, and converts those of the second, into the
  // registers that the last but one has left.
  //
  // 16-bit tensor cores keep all of fp32's bits. Unless scales make it promote, a warp therefore
  // never waits for its newest wgmma until the tile ends.
  __device__ void convert_and_multiply(Accumulators& sums) {
    constexpr int kConvertAhead = 2;
    constexpr int kFetchAhead = 3;
    constexpr int kRing = 4;

    ptx::Fragment ring[kRing];
    Factors<C> factors;
    if constexpr (C::kScalesOperand) factors = slabs_.read(0);
#pragma unroll
    for (int i = 0; i < kConvertAhead; ++i) {
      ring[i] = convert(weights_.fetch(stages_.slot(), i), factors, i);
    }
    RawFragment raw = weights_.fetch(stages_.slot(), kConvertAhead);

    uint32_t last_slot = 0;
#pragma unroll 1
    for (uint32_t step = 0; step < steps_; ++step) {
      const uint32_t slot = stages_.slot();
      const ptx::TileDescriptor x = stages_.x();
      Partials partials;
#pragma unroll
      for (int i = 0; i < kWgmmas; ++i) {
        ptx::wgmma_fence();
        ptx::wgmma<C::kTileM, C::kXType>(C::kPromotes ? partials[i / kChunkWgmmas] : sums,
                                         ring[i % kRing], x_part(x, i),
                                         !C::kPromotes || i % kChunkWgmmas > 0);
        ptx::wgmma_commit();
        if (i + kFetchAhead == kWgmmas) stages_.move_to_next();
        if (i + kConvertAhead == kWgmmas) {
          // From here on, the weights that are converted are the next step's.
          const uint32_t scaled_step = C::kScalesOperand ? step + 1 : step;
          if (scaled_step < steps_) factors = slabs_.read(scaled_step);
        }
        ptx::wgmma_wait<kRing - kConvertAhead>();
        if (!C::kPromotes && i + 1 == kRing - kConvertAhead && step > 0) stages_.release(last_slot);
        const RawFragment next = weights_.fetch(stages_.slot(), (i + kFetchAhead) % kWgmmas);
        ring[(i + kConvertAhead) % kRing] = convert(raw, factors, (i + kConvertAhead) % kWgmmas);
        raw = next;
      }
      if constexpr (C::kPromotes) {
        ptx::wgmma_wait<0>();
        stages_.release(slot);
        promote(sums, partials, factors);
      }
      last_slot = slot;
    }
    if constexpr (!C::kPromotes) {
      ptx::wgmma_wait(sums);
      stages_.release(last_slot);
    }
  }

  // The part of a stage's x that its i-th wgmma takes.
  __device__ static ptx::TileDescriptor x_part(ptx::TileDescriptor x, int i) {
    const int bytes = i * ptx::kWgmmaRowBytes;
    return x.moved(bytes / kSwizzleBytes * C::kXPanelBytes + bytes % kSwizzleBytes);
  }

  // For a step's i-th wgmma.
  __device__ static ptx::Fragment convert(const RawFragment& raw, const Factors<C>& factors,
                                          int i) {
    return WeightReader<C>::convert(raw, factors.of_weights(i / kChunkWgmmas));
  }

  __device__ static void promote(Accumulators& sums, Partials& partials,
                                 const Factors<C>& factors) {
#pragma unroll
    for (int chunk = 0; chunk < C::kChunks; ++chunk) {
#pragma unroll
      for (int i = 0; i < C::kAccumulators; ++i) {
        factors.promote(sums[i], ptx::once_done(partials[chunk][i]), chunk, i);
      }
    }
  }

  uint32_t steps_;
  StageReader<C> stages_;
  std::conditional_t<C::kIsFine, FineReader<C>, SlabReader<C>> slabs_;
  WeightReader<C> weights_;
};

}  // namespace mirgemm::sm90::swap_ab
