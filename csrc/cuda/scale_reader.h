// Scales and bias as GPU kernels read them: any dtype, strides and block size, at a few
// instructions for each scale.
#pragma once

#include <cstdint>

#include "core/divisor.h"
#include "core/problem.h"

namespace mirgemm::gpu {

// Scales that are on their way from memory. Nothing waits for them until they are decoded.
template <int kCount>
struct RawScales {
  uint32_t bits[kCount];  // NOLINT(*-avoid-c-arrays): std::array is host-only
};

// Of an element, in the matrix that a grid scales.
struct Place {
  uint32_t row;
  uint32_t col;
};

#ifdef __CUDACC__
// A float32 scale in a grid, from which the next one takes only an addition.
class ScaleWalk {
 public:
  ScaleWalk() = default;
  __device__ ScaleWalk(const uint8_t* first, int64_t row_bytes, int64_t col_bytes)
      : address_(first), row_bytes_(row_bytes), col_bytes_(col_bytes) {
    move(0);
  }

  __device__ const float* floats() const { return reinterpret_cast<const float*>(address_); }
  __device__ RawScales<1> fetch() const { return {__float_as_uint(*floats())}; }

  __device__ void move_down(int grid_rows) { move(grid_rows * row_bytes_); }
  __device__ void move_right(int grid_cols) { move(grid_cols * col_bytes_); }

 private:
  __device__ void move(int64_t bytes) {
    address_ += bytes;
    asm("" : "+l"(address_));  // or each use would work it out anew
    __builtin_assume(__isGlobal(address_));
  }

  const uint8_t* address_;
  int64_t row_bytes_;
  int64_t col_bytes_;
};
#endif

class ScaleReader {
 public:
  // `absent` is every scale's value if the grid has no data.
  ScaleReader(const ScaleGrid& grid, int64_t matrix_rows, float absent = 1.0F)
      : data_(static_cast<const uint8_t*>(grid.data)),
        row_bytes_(grid.row_stride * bytes_of(grid.dtype)),
        col_bytes_(grid.col_stride * bytes_of(grid.dtype)),
        expert_bytes_(grid.expert_stride * bytes_of(grid.dtype)),
        block_rows_(grid.block_rows),
        block_cols_(grid.block_cols),
        last_row_(static_cast<uint32_t>(matrix_rows - 1)),
        absent_bits_(bits_of(absent)),
        dtype_(grid.data == nullptr ? DType::f32 : grid.dtype),
        divides_(grid.divides) {}

#ifdef __CUDACC__
  // The scales that cover place_of(0), place_of(1), and so on. Rows beyond the matrix repeat its
  // last one, so that no read leaves the caller's tensor.
  template <int kCount, typename PlaceOf>
  __device__ RawScales<kCount> fetch_each(uint32_t expert, PlaceOf place_of) const {
    RawScales<kCount> raw;
    const uint8_t* grid = data_ + expert * expert_bytes_;
    const auto read = [&]<typename Bits>(Bits) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        raw.bits[i] = *reinterpret_cast<const Bits*>(address(grid, place_of(i)));
      }
    };
    if (data_ == nullptr) {
      for (uint32_t& bits : raw.bits) bits = absent_bits_;
    } else if (dtype_ == DType::f32) {
      read(uint32_t{});
    } else if (dtype_ == DType::e8m0) {
      read(uint8_t{});
    } else {
      read(uint16_t{});
    }
    return raw;
  }

  // The same for column `col` in rows `row`, `row + row_step`, and so on.
  template <int kCount = 1>
  __device__ RawScales<kCount> fetch(uint32_t expert, uint32_t row, uint32_t col = 0,
                                     uint32_t row_step = 0) const {
    return fetch_each<kCount>(expert, [&](int i) { return Place{row + i * row_step, col}; });
  }

  // What to multiply by.
  template <int kCount>
  __device__ void decode(const RawScales<kCount>& raw, float (&values)[kCount]) const {
    const auto decode_as = [&](DType dtype) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = mirgemm::decode(dtype, raw.bits[i]);
    };
    if (dtype_ == DType::f32) {
      decode_as(DType::f32);
    } else if (dtype_ == DType::bf16) {
      decode_as(DType::bf16);
    } else if (dtype_ == DType::f16) {
      decode_as(DType::f16);
    } else {
      decode_as(DType::e8m0);
    }
    if (divides_) {
#pragma unroll
      for (float& value : values) value = 1.0F / value;
    }
  }

  __device__ float decode(const RawScales<1>& raw) const {
    float value[1];
    decode(raw, value);
    return value[0];
  }

  __device__ float at(uint32_t expert, uint32_t row, uint32_t col = 0) const {
    return decode(fetch(expert, row, col));
  }

  // Several neighbours in a row as they are stored, from a scale that is aligned to all of them.
  template <typename Vector>
  __device__ Vector fetch_as(Place place) const {
    return *reinterpret_cast<const Vector*>(address(data_, place));
  }

  // From the scale that covers an element.
  __device__ ScaleWalk walk(uint32_t expert, Place place) const {
    return {address(data_ + expert * expert_bytes_, place), row_bytes_, col_bytes_};
  }

  // Into L2.
  __device__ void prefetch(Place place) const {
    if (data_ != nullptr) asm volatile("prefetch.global.L2 [%0];" ::"l"(address(data_, place)));
  }
#endif

 private:
#ifdef __CUDACC__
  __device__ const uint8_t* address(const uint8_t* grid, Place place) const {
    const uint8_t* column = grid + place.col / block_cols_ * col_bytes_;
    asm("" : "+l"(column));  // or `grid` would be added last, once for each scale
    __builtin_assume(__isGlobal(column));
    return column + min(place.row, last_row_) / block_rows_ * row_bytes_;
  }
#endif

  const uint8_t* data_;
  int64_t row_bytes_;
  int64_t col_bytes_;
  int64_t expert_bytes_;
  Divisor block_rows_;
  Divisor block_cols_;
  uint32_t last_row_;
  uint32_t absent_bits_;
  DType dtype_;
  bool divides_;
};

// A bias is read like a row scale of w.
inline ScaleReader bias_reader(const Bias& bias, int64_t n) {
  return {{.data = bias.data,
           .dtype = bias.dtype,
           .block_rows = 1,
           .row_stride = bias.stride,
           .expert_stride = bias.expert_stride},
          n,
          /*absent=*/0.0F};
}

// Each operand's scale is in one of the two pairs, and stands for 1 in the other.
struct Scales {
  explicit Scales(const Problem& problem)
      : x_loop(problem.x.scale.loop_part(), problem.m()),
        w_loop(problem.w.scale.loop_part(), problem.n()),
        x_epilogue(problem.x.scale.epilogue_part(), problem.m()),
        w_epilogue(problem.w.scale.epilogue_part(), problem.n()),
        bias(bias_reader(problem.bias, problem.n())) {}

  ScaleReader x_loop;
  ScaleReader w_loop;
  ScaleReader x_epilogue;
  ScaleReader w_epilogue;
  ScaleReader bias;
};

}  // namespace mirgemm::gpu
