// The description of one compiled kernel.
#pragma once

#include <cstdint>

#include "core/device.h"
#include "core/dtype.h"

namespace mirgemm {

enum class Family : uint8_t {
  sm90,             // TMA and wgmma, whose 64-row operand is x
  sm90_swap_ab,     // that operand is w, so that x may be narrow and w may come from registers
  portable_mma,     // shared-memory tiles and mma.sync
  portable_stream,  // few rows of x: weights go from memory straight to mma.sync
  portable_fma,     // no tensor cores, no conditions
  cpu_dot,          // few rows of x: dot products with rows of w
  cpu_panel,        // w is decoded a cache-sized panel at a time
};

// Where a kernel applies scales that vary along K. The others wait for its epilogue.
enum class Scaling : uint8_t {
  none,      // it takes no scales or bias at all, as both operands are floats
  epilogue,  // nowhere
  k_loop,    // to each step's sums
  operand,   // to w as it is converted, which rounds it to bfloat16
};

struct Tile {
  int m = 0;
  int n = 0;
  int k = 0;
};

// The smallest blocks of scales that a fine kernel takes. Those of x may always be single rows.
struct Grain {
  int w_rows = 0;
  int cols = 0;

  bool operator==(const Grain&) const = default;
};

struct Kernel {
  Family family = Family::portable_fma;

  // Tensor-core kernels are compiled for one pair of operand types; the others take any.
  DType x = DType::e4m3;
  DType w = DType::e4m3;
  Scaling scaling = Scaling::k_loop;

  Tile tile{};
  int warps = 0;
  int stages = 0;          // of a portable kernel; sm90::Layout works out a Hopper kernel's
  int blocks_per_sm = 1;   // that a Hopper kernel leaves room for
  bool quantizes = false;  // makes its FP8 x from a float one
  bool grouped = false;    // a Hopper kernel for routed rows, and no others
  bool bf16x3 = false;     // float32 operands, into three bfloat16 parts each
  bool aligns = false;   // a Hopper kernel that loads w without TMA, so its rows may start anywhere
  bool is_fast = false;  // leaves FP8 sums in the tensor cores, as accum="fast" allows
  bool pingpong = false;  // its two warpgroups take whole tiles in turn
  Grain grain{};          // of a Hopper kernel for scales that change within a K step, or by row

  CpuIsa isa = CpuIsa::generic;

  [[nodiscard]] constexpr bool is_cuda() const {
    return family != Family::cpu_dot && family != Family::cpu_panel;
  }
  [[nodiscard]] constexpr bool is_hopper() const {
    return family == Family::sm90 || family == Family::sm90_swap_ab;
  }
  [[nodiscard]] constexpr bool uses_tensor_cores() const {
    return is_cuda() && family != Family::portable_fma;
  }
  [[nodiscard]] constexpr bool scales_in_loop() const {
    return scaling == Scaling::k_loop || scaling == Scaling::operand;
  }
  [[nodiscard]] constexpr bool is_fine() const { return grain.cols > 0; }
  [[nodiscard]] constexpr int chunk_k() const { return is_fine() ? grain.cols : tile.k; }
  [[nodiscard]] constexpr bool rounds_to_tf32() const { return w == DType::f32 && !bf16x3; }

  // Of a Hopper kernel: whether it can also read an operand whose columns are the dense ones.
  [[nodiscard]] constexpr bool takes_transposed() const { return is_float(w) && !rounds_to_tf32(); }
};

}  // namespace mirgemm
