// The description of one compiled kernel.
#pragma once

#include <cstdint>

#include "core/device.h"
#include "core/dtype.h"

namespace mirgemm {

enum class Family : uint8_t {
  sm90,             // TMA and wgmma, with x as wgmma's operand A, which has 64 rows
  sm90_swap_ab,     // w is operand A, so that x may have few rows and w may come from registers
  portable_fp8,     // as portable_mma, with the FP8 mma.sync of sm_89 and later
  portable_mma,     // shared-memory tiles and mma.sync
  portable_stream,  // few rows of x: weights go from memory straight to mma.sync
  portable_fma,     // no tensor cores, no conditions
  cpu_dot,          // few rows of x: dot products with rows of w
  cpu_panel,        // w is decoded a cache-sized panel at a time
  torch_scaled_mm,  // PyTorch's FP8 product
  torch_linear,     // PyTorch's bfloat16 product, on w dequantized in pieces
};

// Where a kernel applies scales that vary along K. All other scales are applied in its epilogue.
enum class Scaling : uint8_t {
  none,      // it takes no scales or bias at all, as both operands are floats
  epilogue,  // it takes no scales that vary along K
  k_loop,    // to the partial accumulators of each K step
  operand,   // to w as it is converted, which rounds it to bfloat16
};

// The parts of a Hopper kernel. sm90/kernel.cuh maps each to its type.
enum class SchedulerKind : uint8_t {
  persistent,  // each block takes tile after tile
  split_k,     // the same, or a cluster shares the K of one tile, as the launch says
  stream_k,    // the same, and the launch may cut the tiles of the last wave along K
  grouped,     // the tiles of routed rows, which only the GPU can know
};

enum class ProducerKind : uint8_t {
  tma,         // loads both operands
  quantizing,  // TMA loads w, and four warps make FP8 of a few rows of a float x
  unaligned,   // TMA loads x, and four warps load a w whose rows start at any byte
  tma_for_w,   // loads only w, as the mainloop keeps x
  gathering,   // TMA loads w, and the same warp copies rows of x that lie apart
};

enum class MainloopKind : uint8_t {
  promoting,    // FP8 operands; partial accumulators are added up in float32
  mixed_input,  // a 16-bit x; threads convert w in registers
  widening,     // the same, but tensor cores convert it
  quantizing,   // the same as promoting, after it has made FP8 of a tile's whole rows of x
  direct,       // the tensor cores accumulate all of K
  pingpong,     // the same, but two warpgroups take whole tiles in turn
  bf16x3,       // float32 operands, as three bfloat16 terms each; portable kernels have it too
};

enum class EpilogueKind : uint8_t {
  plain,  // scales and bias
  fused,  // and then an activation, a residual, and perhaps quantization
  gated,  // the same, where the tile's second half is from a weight that multiplies the first's
};

struct Tile {
  int m = 0;
  int n = 0;
  int k = 0;
};

// The smallest blocks of scales that a fine-grained kernel takes. Those of x may always be one row
// high.
struct Grain {
  int w_rows = 0;
  int cols = 0;

  bool operator==(const Grain&) const = default;
};

// Of each thread of a lean kernel, as it is launched.
inline constexpr int kLeanRegisters = 136;

struct Kernel {
  Family family = Family::portable_fma;

  // Tensor-core kernels are compiled for one pair of operand types; the others take any.
  DType x = DType::e4m3;
  DType w = DType::e4m3;
  Scaling scaling = Scaling::k_loop;
  Tile tile{};

  // Of a Hopper kernel. A portable one has the last two as well.
  SchedulerKind scheduler = SchedulerKind::persistent;
  ProducerKind producer = ProducerKind::tma;
  MainloopKind mainloop = MainloopKind::promoting;
  EpilogueKind epilogue = EpilogueKind::plain;
  int blocks_per_sm = 1;  // that it leaves shared memory and registers for
  Grain grain{};          // if its scales may change within a K step, or from row to row of w
  bool is_deep = false;   // it has one more stage, and so cannot stage a whole tile of y
  bool w_is_transposed = false;  // it takes only a column-major FP8 w, with a scale for each column

  // Of a portable kernel. A Hopper kernel's follow from its parts.
  int warps = 0;
  int stages = 0;

  CpuIsa isa = CpuIsa::generic;

  // Each entry is one of these three. PyTorch's products run on either kind of device.
  [[nodiscard]] constexpr bool is_cpu() const {
    return family == Family::cpu_dot || family == Family::cpu_panel;
  }
  [[nodiscard]] constexpr bool is_handed_over() const {
    return family == Family::torch_scaled_mm || family == Family::torch_linear;
  }
  [[nodiscard]] constexpr bool is_cuda() const { return !is_cpu() && !is_handed_over(); }

  [[nodiscard]] constexpr bool is_hopper() const { return family == Family::sm90 || swaps_ab(); }
  [[nodiscard]] constexpr bool swaps_ab() const { return family == Family::sm90_swap_ab; }
  [[nodiscard]] constexpr bool uses_tensor_cores() const {
    return is_cuda() && family != Family::portable_fma;
  }

  [[nodiscard]] constexpr bool is_grouped() const { return scheduler == SchedulerKind::grouped; }
  [[nodiscard]] constexpr bool aligns() const { return producer == ProducerKind::unaligned; }
  [[nodiscard]] constexpr bool gathers() const { return producer == ProducerKind::gathering; }
  [[nodiscard]] constexpr bool widens_w() const { return mainloop == MainloopKind::widening; }
  [[nodiscard]] constexpr bool is_pingpong() const { return mainloop == MainloopKind::pingpong; }
  [[nodiscard]] constexpr bool is_bf16x3() const { return mainloop == MainloopKind::bf16x3; }

  [[nodiscard]] constexpr bool fuses() const { return epilogue != EpilogueKind::plain; }
  [[nodiscard]] constexpr bool is_gated() const { return epilogue == EpilogueKind::gated; }

  // The columns of y in a tile.
  [[nodiscard]] constexpr int out_cols() const { return is_gated() ? tile.n / 2 : tile.n; }

  // Its tiles may belong to different weights, which share x.
  [[nodiscard]] constexpr bool takes_siblings() const {
    return is_hopper() && is_fp8(w) && !is_grouped() && !aligns() && !is_fine() && !fuses() &&
           !is_pingpong() && !w_is_transposed;
  }

  // It does the work of act_quant.
  [[nodiscard]] constexpr bool quantizes() const {
    return producer_quantizes() || mainloop_quantizes();
  }
  [[nodiscard]] constexpr bool producer_quantizes() const {
    return producer == ProducerKind::quantizing;
  }
  [[nodiscard]] constexpr bool mainloop_quantizes() const {
    return mainloop == MainloopKind::quantizing;
  }

  // FP8 tensor cores accumulate all of K, as accum="fast" allows.
  [[nodiscard]] constexpr bool is_fast() const {
    return is_fp8(w) && (mainloop == MainloopKind::direct || is_pingpong());
  }

  [[nodiscard]] constexpr bool scales_in_loop() const {
    return scaling == Scaling::k_loop || scaling == Scaling::operand;
  }
  [[nodiscard]] constexpr bool is_fine() const { return grain.cols > 0; }

  // The length of K for which its scales must hold.
  [[nodiscard]] constexpr int chunk_k() const {
    if (w_is_transposed) return 1;
    return is_fine() ? grain.cols : tile.k;
  }

  // Its two consumer warpgroups can do with fewer registers than the SM has. It leaves the rest to
  // a small kernel before or after it, such as a quantizer, so that their launches overlap.
  [[nodiscard]] constexpr bool is_lean() const {
    const int rows = swaps_ab() ? tile.n : tile.m;
    const int cols = swaps_ab() ? tile.m : tile.n;
    if (!is_hopper() || rows != 128 || producer != ProducerKind::tma || is_fine()) return false;
    if (is_float(w)) return mainloop == MainloopKind::direct && cols <= 128;
    return mainloop == MainloopKind::promoting && cols <= (scales_in_loop() ? 96 : 160);
  }

  [[nodiscard]] constexpr bool rounds_to_tf32() const { return w == DType::f32 && !is_bf16x3(); }

  // Of a Hopper kernel: whether it can read either float operand in either order.
  [[nodiscard]] constexpr bool takes_transposed() const { return is_float(w) && !rounds_to_tf32(); }
};

}  // namespace mirgemm
