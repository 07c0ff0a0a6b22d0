// The passes that open and close an expert block on a GPU, behind a header that needs no CUDA
// toolkit.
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

void dispatch(const Dispatch& dispatch, const DeviceInfo& device, Runtime& runtime);
void combine(const Combination& combination, const DeviceInfo& device, Runtime& runtime);

}  // namespace mirgemm::gpu
