#include "sm90/tensor_map.h"

#include <array>

#include "cuda/driver.h"
#include "sm90/geometry.h"

namespace mirgemm::sm90 {
namespace {

CUtensorMapDataType element_type(const MatrixStack& stack) {
  if (stack.rounds_to_tf32) return CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  const int bytes = bytes_of(stack.first.dtype);
  if (bytes == 1) return CU_TENSOR_MAP_DATA_TYPE_UINT8;
  return bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32;
}

CUtensorMap map_tiles(const MatrixStack& stack, int rows, int cols, CUtensorMapSwizzle swizzle) {
  static const gpu::DriverFunction<decltype(cuTensorMapEncodeTiled)> encode(
      "cuTensorMapEncodeTiled");
  const Matrix& matrix = stack.first;
  const std::array sizes{static_cast<cuuint64_t>(matrix.cols), static_cast<cuuint64_t>(matrix.rows),
                         static_cast<cuuint64_t>(stack.count)};
  const std::array pitches{static_cast<cuuint64_t>(matrix.pitch_bytes()),
                           static_cast<cuuint64_t>(stack.pitch_bytes)};
  const std::array box{static_cast<cuuint32_t>(cols), static_cast<cuuint32_t>(rows), cuuint32_t{1}};
  const std::array<cuuint32_t, 3> steps{1, 1, 1};

  CUtensorMap map{};
  encode(&map, element_type(stack), sizes.size(), const_cast<void*>(matrix.data), sizes.data(),
         pitches.data(), box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
         CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

}  // namespace

CUtensorMap map_swizzled_tiles(const MatrixStack& stack, int rows, int row_bytes) {
  return map_tiles(
      stack, rows, row_bytes / bytes_of(stack.first.dtype),
      row_bytes == kSwizzleBytes ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B);
}

CUtensorMap map_plain_tiles(const MatrixStack& stack, int rows, int cols) {
  return map_tiles(stack, rows, cols, CU_TENSOR_MAP_SWIZZLE_NONE);
}

}  // namespace mirgemm::sm90
