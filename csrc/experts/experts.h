// The passes of an expert block on a GPU, behind a header that needs no CUDA toolkit.
#pragma once

#include "core/device.h"
#include "core/experts.h"
#include "core/runtime.h"
#include "quantize/row_split.h"

namespace mirgemm::gpu {

// Whether dispatch can quantize these tokens, with a scale for each `block_cols` of a row.
inline bool can_quantize(const Matrix& x, int32_t block_cols) {
  constexpr int64_t kLongestRow = int64_t{kMostTeamThreads} * kPacketsPerThread * Teams::kPieceSize;
  return x.dtype != DType::f32 && x.has_aligned_rows() && x.cols % Teams::kPieceSize == 0 &&
         x.cols <= kLongestRow && lanes_can_share(block_cols);
}

inline constexpr int kMatvecStepK = 128;

// Whether a Matvec can take the place of this grouped product.
inline bool suits_matvec(const Problem& problem) {
  const ActQuant mode = problem.x_source.mode;
  return problem.y.dtype != DType::f32 && problem.w.values.dtype == DType::e4m3 &&
         problem.w.has_aligned_rows() && problem.k() % kVectorBytes == 0 &&
         problem.w.scale.holds_for(kMatvecStepK) && mode != ActQuant::tensor &&
         (mode != ActQuant::group || problem.x.scale.block_cols == kMatvecStepK);
}

void dispatch(const Dispatch& dispatch, const DeviceInfo& device, Runtime& runtime);
void matvec(const Matvec& call, const DeviceInfo& device, Runtime& runtime);
void combine(const Combination& combination, const DeviceInfo& device, Runtime& runtime);

}  // namespace mirgemm::gpu
