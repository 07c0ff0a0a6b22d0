// How a consumer thread reads fine-grained scales. fine.cuh describes their tiles, and none.cuh the
// interface.
#pragma once

#include "sm90/mainloop/scales/layout.h"
#include "sm90/part.cuh"

namespace mirgemm::sm90 {

// One chunk's scales for a thread's accumulators in kCols of wgmma's columns.
template <typename Scales, int kCols>
struct ChunkScales {
  static constexpr int kSegmentRows = Scales::kSegmentRows;
  static constexpr bool kByColumn = is_fp8(Scales::Shape::kXType) && kSegmentRows == 1;
  static constexpr int kSegments = kSegmentRows == 1 ? 1 : kCols / kSegmentRows;

  __device__ void promote(float& acc, float partial, int i) const {
    if constexpr (kByColumn) partial *= of_column[i / 8 * 4 + i % 2 * 2 + i / 4 % 2];
    acc += partial * of_row[kSegments == 1 ? 0 : i * 2 / kSegmentRows][i / 2 % 2];
  }

  float of_row[kSegments][2];  // times the scale of each segment, unless those are single rows
  float of_column[kByColumn ? kCols / 4 : 1];
};

// A position in the pipeline of scale tiles.
template <typename Scales>
class FineScaleCursor {
 public:
  __device__ FineScaleCursor(typename Scales::State& state, uint32_t warp)
      : state_(state), pipeline_(state.barriers), warp_(warp) {}

  __device__ void open() {
    pipeline_.consumer_wait();
    step_ = state_.tiles[pipeline_.stage()][0][0];
  }

  __device__ void end_step() { step_ += Scales::kChunks * kScaleFragmentRows; }
  __device__ void close() { pipeline_.consumer_release(); }

  template <int kCols>
  __device__ ChunkScales<Scales, kCols> read(int chunk, int first_col = 0) const {
    using Chunk = ChunkScales<Scales, kCols>;
    const uint32_t lane = ptx::lane_index();
    const float2 rows = lines<float2>(kFirstGroupOfA + warp_, chunk)[lane / 4];
    Chunk scales;
#pragma unroll
    for (int i = 0; i < Chunk::kSegments; ++i) {
      float segment = 1.0F;
      if constexpr (Scales::kSegmentRows > 1) {
        segment = lines<float2>(0, chunk)[first_col / Scales::kSegmentRows + i].x;
      }
      scales.of_row[i][0] = rows.x * segment;
      scales.of_row[i][1] = rows.y * segment;
    }
#pragma unroll
    for (int col = 0; Chunk::kByColumn && col < kCols; col += kScaleFragmentRows) {
      const int group = kFirstGroupOfB + (first_col + col) / kScaleFragmentRows;
      const float4 four = lines<float4>(group, chunk)[lane % 4];
      float* own = scales.of_column + col / 4;
      own[0] = four.x, own[1] = four.y, own[2] = four.z, own[3] = four.w;
    }
    return scales;
  }

 private:
  static constexpr int kFirstGroupOfA = Scales::Shape::kSwapAB ? 0 : Scales::kWGroups;
  static constexpr int kFirstGroupOfB = Scales::Shape::kSwapAB ? Scales::kWGroups : 0;

  template <typename Vector>
  __device__ const Vector* lines(uint32_t group, int chunk) const {
    return reinterpret_cast<const Vector*>(step_ + (group * Scales::kTileChunks + chunk) *
                                                       kScaleFragmentRows);
  }

  typename Scales::State& state_;
  PipelineState<kScaleStages> pipeline_;
  uint32_t warp_;
  const float* step_;  // the current step's scales, in the first group
};

template <typename Scales, int kCols>
class FineScaleReader : public FineScaleCursor<Scales> {
 public:
  static constexpr bool kCanReach = false;  // as the 1 x 32 kernel would spill

  __device__ FineScaleReader(const Params& /*params*/, typename Scales::State& state, uint32_t warp)
      : FineScaleCursor<Scales>(state, warp) {}

  __device__ void open(uint32_t /*steps*/) { FineScaleCursor<Scales>::open(); }
  __device__ void reach(uint32_t /*left*/) {}
  __device__ void fetch_step(bool /*has_more*/) {}
  __device__ void begin_step() {}

  __device__ void begin_pass(int chunk, int first_col) {
    scales_ = this->template read<kCols>(chunk, first_col);
  }

  template <int kOffset>
  __device__ void promote(float& acc, float partial, int /*at*/, int i) const {
    scales_.promote(acc, partial, i);
  }

 private:
  ChunkScales<Scales, kCols> scales_;
};

template <typename Scales>
struct FineStepScales {
  __device__ void promote(float& acc, float partial, int chunk, int i) const {
    chunks[chunk].promote(acc, partial, i);
  }

  __device__ float2 of_weights(int chunk) const {
    return {chunks[chunk].of_row[0][0], chunks[chunk].of_row[0][1]};
  }

  ChunkScales<Scales, Scales::Shape::kM> chunks[Scales::kChunks]{};
};

template <typename Scales>
class FineStepReader {
 public:
  static constexpr bool kReadsBeyond = false;

  __device__ FineStepReader(typename Scales::State& state, uint32_t warp) : cursor_(state, warp) {}

  __device__ FineStepScales<Scales> read(uint32_t step, uint32_t steps, NotComputed) {
    constexpr int kTileSteps = Scales::kTileSteps;
    step % kTileSteps == 0 ? cursor_.open() : cursor_.end_step();
    FineStepScales<Scales> scales;
#pragma unroll
    for (int i = 0; i < Scales::kChunks; ++i) {
      scales.chunks[i] = cursor_.template read<Scales::Shape::kM>(i);
    }
    if (step % kTileSteps == kTileSteps - 1 || step + 1 == steps) cursor_.close();
    return scales;
  }

 private:
  FineScaleCursor<Scales> cursor_;
};

}  // namespace mirgemm::sm90
