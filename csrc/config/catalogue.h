// Every compiled kernel. This one list drives instantiation, the planner and the tests.
#pragma once

#include <array>

#include "config/kernel.h"

namespace mirgemm {
namespace catalogue {

using enum DType;
using enum Scaling;

struct Types {
  DType x = e4m3;
  DType w = e4m3;
};

struct Shape {
  int m;
  int n;
  int blocks_per_sm = 1;
};

// Splitting K within a cluster takes shared memory for a whole tile in float32, so larger tiles use
// stream-K. A small tile leaves no SM idle for long.
constexpr SchedulerKind scheduler_for(Family family, Shape shape) {
  if (family == Family::sm90_swap_ab && shape.m <= 128 && shape.n >= 64)
    return SchedulerKind::split_k;
  return shape.m >= 128 ? SchedulerKind::stream_k : SchedulerKind::persistent;
}

// For kernels that have no registers to spare for stream-K, or whose tiles must be equally long.
constexpr Kernel without_stream_k(Kernel kernel) {
  if (kernel.scheduler == SchedulerKind::stream_k) kernel.scheduler = SchedulerKind::persistent;
  return kernel;
}

constexpr Kernel with_stream_k(Kernel kernel) {
  kernel.scheduler = SchedulerKind::stream_k;
  return kernel;
}

// Threads can convert w in the shadow of many rows' wgmmas, unless they also promote. It takes more
// rows if they scale w too.
constexpr MainloopKind mainloop_for(Scaling scaling, Shape shape, Types types) {
  if (is_fp8(types.x)) return MainloopKind::promoting;
  const bool has_shadow = scaling != k_loop && shape.m > (scaling == operand ? 160 : 96);
  return types.w == e4m3 && !has_shadow ? MainloopKind::widening : MainloopKind::mixed_input;
}

constexpr Kernel hopper(Family family, Scaling scaling, Shape shape, Types types) {
  // Whole K steps of a large tile with a 16-bit x would leave room for too few stages.
  const bool halves_steps =
      !is_fp8(types.x) && scaling != k_loop && (shape.m >= 128 || (shape.m > 64 && shape.n > 128));
  return {.family = family,
          .x = types.x,
          .w = types.w,
          .scaling = scaling,
          .tile = {.m = shape.m, .n = shape.n, .k = halves_steps ? 64 : 128},
          .scheduler = scheduler_for(family, shape),
          .mainloop = mainloop_for(scaling, shape, types),
          .blocks_per_sm = shape.blocks_per_sm};
}

constexpr Kernel plain(Scaling scaling, Shape shape, Types types = {}) {
  return hopper(Family::sm90, scaling, shape, types);
}

constexpr Kernel swap_ab(Scaling scaling, Shape shape, Types types = {}) {
  return hopper(Family::sm90_swap_ab, scaling, shape, types);
}

constexpr Kernel quantizing(Kernel kernel) {
  kernel.producer = ProducerKind::quantizing;
  return kernel;
}

// It quantizes a tile's whole rows of x, and keeps them in shared memory.
constexpr Kernel resident(Kernel kernel) {
  kernel.scheduler = SchedulerKind::persistent;
  kernel.producer = ProducerKind::tma_for_w;
  kernel.mainloop = MainloopKind::quantizing;
  return kernel;
}

constexpr Kernel grouped(Kernel kernel) {
  kernel.scheduler = SchedulerKind::grouped;
  return kernel;
}

constexpr Kernel with_epilogue(EpilogueKind kind, Kernel kernel) {
  kernel.epilogue = kind;
  return kernel;
}

// The first product of an expert block.
constexpr Kernel gathering(Kernel kernel) {
  kernel.producer = ProducerKind::gathering;
  return grouped(with_epilogue(EpilogueKind::gated, kernel));
}

// For a few rows of tiles, whose weights mostly come from memory. One more stage gains those 3 to
// 10%. With many rows it loses up to 5%, if the kernel would otherwise have had a store warp.
constexpr Kernel deep(Kernel kernel) {
  kernel.is_deep = true;
  return kernel;
}

constexpr Kernel converted_by_threads(Kernel kernel) {
  kernel.mainloop = MainloopKind::mixed_input;
  return kernel;
}

constexpr Kernel fast(Kernel kernel) {
  kernel.mainloop = MainloopKind::direct;
  return kernel;
}

constexpr Kernel pingpong(Kernel kernel) {
  kernel.mainloop = MainloopKind::pingpong;
  return without_stream_k(kernel);
}

constexpr Kernel unaligned(Kernel kernel) {
  kernel.producer = ProducerKind::unaligned;
  return without_stream_k(kernel);
}

constexpr Kernel fine(Kernel kernel, Grain grain = {.w_rows = 1, .cols = 32}) {
  kernel.grain = grain;
  return without_stream_k(kernel);
}

// A row of its tile of w is a whole swizzle's width of N.
constexpr Kernel transposed(int m) {
  Kernel kernel = swap_ab(operand, {.m = m, .n = 128}, {.x = bf16});
  kernel.tile.k = 64;
  kernel.w_is_transposed = true;
  return converted_by_threads(kernel);
}

// For two float operands. A K step is 128 bytes of each row, the width of TMA's swizzle.
constexpr Kernel unscaled(Family family, Shape shape, DType dtype) {
  Kernel kernel = hopper(family, none, shape, {.x = dtype, .w = dtype});
  kernel.tile.k = 128 / bytes_of(dtype);
  kernel.mainloop = MainloopKind::direct;
  return kernel;
}

constexpr Kernel bf16x3(Family family, Shape shape) {
  Kernel kernel = unscaled(family, shape, f32);
  kernel.mainloop = MainloopKind::bf16x3;
  return without_stream_k(kernel);
}

constexpr Kernel mma(Scaling scaling, Types types) {
  // Scaling in the K loop needs a second set of accumulators, and so a smaller tile.
  return {.family = Family::portable_mma,
          .x = types.x,
          .w = types.w,
          .scaling = scaling,
          .tile = {.m = 128, .n = scaling == epilogue ? 256 : 128, .k = 64},
          .warps = 8,
          .stages = types.x == f32 ? 2 : 3};
}

// It promotes after every K step, and that leaves the tensor cores the bottleneck. So there is no
// kernel that scales only in its epilogue.
constexpr Kernel fp8_mma(Shape shape, int warps, int stages) {
  return {.family = Family::portable_fp8,
          .tile = {.m = shape.m, .n = shape.n, .k = 64},
          .warps = warps,
          .stages = stages};
}

// The stages fit the GPUs with the least shared memory.
constexpr Kernel unscaled_mma(DType dtype) {
  Kernel kernel = mma(none, {.x = dtype, .w = dtype});
  if (dtype == f32) kernel.mainloop = MainloopKind::bf16x3;
  kernel.tile.n = dtype == f32 ? 64 : 128;
  return kernel;
}

constexpr Kernel stream(Types types) {
  return {.family = Family::portable_stream,
          .x = types.x,
          .w = types.w,
          .tile = {.m = 16, .n = 32, .k = 128},
          .warps = 8};
}

// The tile is only what the cost model takes PyTorch's to be.
constexpr Kernel handed_over(Family family) {
  return {.family = family, .tile = {.m = 128, .n = 128, .k = 64}};
}

constexpr Kernel cpu(Family family, CpuIsa isa) { return {.family = family, .isa = isa}; }

// For decoding. A kernel with room for two blocks on an SM can set up beside the one before it.
inline constexpr std::array kNarrowShapes{
    Shape{.m = 16, .n = 64}, Shape{.m = 16, .n = 64, .blocks_per_sm = 2},
    Shape{.m = 32, .n = 64, .blocks_per_sm = 2}, Shape{.m = 64, .n = 64}};

// These leave no registers for partial accumulators, and so cannot scale in the K loop.
inline constexpr std::array kWideShapes{Shape{.m = 176, .n = 128}, Shape{.m = 192, .n = 128},
                                        Shape{.m = 208, .n = 128}, Shape{.m = 256, .n = 128},
                                        Shape{.m = 96, .n = 192},  Shape{.m = 192, .n = 192}};

// With many rows of an FP8 x, these need fewer multiplications than the finest grain.
inline constexpr std::array kCoarserGrains{Grain{.w_rows = 32, .cols = 32},
                                           Grain{.w_rows = 32, .cols = 64},
                                           Grain{.w_rows = 1, .cols = 128}};

constexpr void list_hopper_fp8(auto add) {
  for (const int n : {256, 192, 144, 128, 112, 96, 64}) add(plain(epilogue, {.m = 128, .n = n}));
  for (const int n : {256, 224, 176, 160}) add(deep(plain(epilogue, {.m = 128, .n = n})));
  for (const int n : {256, 192, 176, 160, 144, 112, 96, 64}) add(plain(k_loop, {.m = 128, .n = n}));
  for (const int n : {256, 224, 160, 128, 96}) add(deep(plain(k_loop, {.m = 128, .n = n})));
  for (const Scaling scaling : {epilogue, k_loop}) {
    for (const int n : {96, 64, 48, 32}) add(plain(scaling, {.m = 64, .n = n}));
    for (const Shape shape : kNarrowShapes) add(swap_ab(scaling, shape));
  }
  // Behind a small kernel, the blocks of the 32-row kernel pair up on SMs, and these do not.
  add(swap_ab(k_loop, {.m = 48, .n = 64}));
  // With swap-AB, the rows of x need not be padded to a multiple of 128.
  for (const int m : {80, 112, 136, 144, 152, 160, 192}) add(swap_ab(epilogue, {.m = m, .n = 128}));
  add(with_stream_k(swap_ab(epilogue, {.m = 104, .n = 128})));
  for (const int n : {256, 224, 144}) {
    add(fast(plain(epilogue, {.m = 128, .n = n})));
  }
  for (const int n : {192, 176}) add(pingpong(plain(epilogue, {.m = 128, .n = n})));
  for (const Types types : {Types{.w = e5m2}, Types{.x = e5m2}, Types{.x = e5m2, .w = e5m2}}) {
    add(plain(k_loop, {.m = 128, .n = 192}, types));
    for (const int m : {16, 64}) add(swap_ab(k_loop, {.m = m, .n = 64}, types));
  }
}

constexpr void list_hopper_quantizing(auto add) {
  for (const Scaling scaling : {epilogue, k_loop}) {
    add(quantizing(swap_ab(scaling, {.m = 16, .n = 64})));
    add(resident(swap_ab(scaling, {.m = 16, .n = 128})));
  }
  add(resident(swap_ab(epilogue, {.m = 48, .n = 192})));
}

// For many rows. With few, a pass of its own costs little, and can quantize for the next product.
constexpr void list_hopper_fused(auto add) {
  for (const Scaling scaling : {epilogue, k_loop}) {
    for (const EpilogueKind kind : {EpilogueKind::fused, EpilogueKind::gated}) {
      for (const int n : {256, 128}) add(with_epilogue(kind, plain(scaling, {.m = 128, .n = n})));
    }
  }
  add(with_epilogue(EpilogueKind::gated, plain(epilogue, {.m = 128, .n = 224})));
}

constexpr void list_hopper_weight_only(auto add) {
  for (const DType x : {bf16, f16}) {
    for (const Scaling scaling : {epilogue, k_loop}) {
      for (const Shape shape : kNarrowShapes) add(swap_ab(scaling, shape, {.x = x}));
      for (const int m : {80, 96, 128}) add(swap_ab(scaling, {.m = m, .n = 64}, {.x = x}));
      for (const int m : {64, 80, 96, 112, 128, 144, 160}) {
        add(swap_ab(scaling, {.m = m, .n = 128}, {.x = x}));
      }
      add(swap_ab(scaling, {.m = 64, .n = 192}, {.x = x}));
    }
    for (const Shape shape : kWideShapes) {
      add(swap_ab(epilogue, shape, {.x = x}));
      if (x == bf16) add(swap_ab(operand, shape, {.x = x}));
    }
    const Types rare{.x = x, .w = e5m2};
    add(swap_ab(k_loop, {.m = 16, .n = 64, .blocks_per_sm = 2}, rare));
    for (const int m : {64, 128}) add(swap_ab(k_loop, {.m = m, .n = 128}, rare));
    add(swap_ab(epilogue, {.m = 256, .n = 128}, rare));
  }
  for (const int m : {64, 128, 256}) add(transposed(m));
}

constexpr void list_hopper_fine(auto add) {
  constexpr Shape kNarrow{.m = 16, .n = 64, .blocks_per_sm = 2};
  constexpr Shape kSquare{.m = 128, .n = 128};
  for (const Shape shape : {kSquare, Shape{.m = 128, .n = 64}, Shape{.m = 64, .n = 64}}) {
    add(fine(plain(k_loop, shape)));
  }
  for (const Grain grain : kCoarserGrains) add(fine(plain(k_loop, kSquare), grain));
  for (const DType x : {e4m3, bf16, f16}) {
    for (const Shape shape : {kNarrow, Shape{.m = 16, .n = 64}, Shape{.m = 32, .n = 64}}) {
      add(fine(swap_ab(k_loop, shape, {.x = x})));
    }
  }
  for (const DType x : {bf16, f16}) add(fine(swap_ab(k_loop, {.m = 64, .n = 128}, {.x = x})));
  for (const int m : {128, 208, 256}) {
    add(fine(swap_ab(operand, {.m = m, .n = 128}, {.x = bf16})));
  }
}

constexpr void list_hopper_unaligned(auto add) {
  for (const Scaling scaling : {epilogue, k_loop}) {
    for (const Shape shape : {Shape{.m = 128, .n = 128}, Shape{.m = 128, .n = 64}}) {
      add(unaligned(plain(scaling, shape)));
    }
  }
  add(unaligned(swap_ab(epilogue, {.m = 160, .n = 128})));
  for (const DType x : {e4m3, bf16, f16}) {
    add(unaligned(swap_ab(k_loop, {.m = 16, .n = 64, .blocks_per_sm = 2}, {.x = x})));
    add(unaligned(swap_ab(k_loop, {.m = 64, .n = 64}, {.x = x})));
  }
  for (const DType x : {bf16, f16}) {
    add(unaligned(swap_ab(k_loop, {.m = 64, .n = 128}, {.x = x})));
    // Widening would cost it a stage.
    add(unaligned(converted_by_threads(swap_ab(k_loop, {.m = 96, .n = 128}, {.x = x}))));
    add(unaligned(swap_ab(epilogue, {.m = 192, .n = 128}, {.x = x})));
  }
  add(unaligned(swap_ab(operand, {.m = 192, .n = 128}, {.x = bf16})));
}

constexpr void list_hopper_grouped(auto add) {
  for (const Scaling scaling : {epilogue, k_loop}) {
    for (const int n : {256, 128}) add(grouped(plain(scaling, {.m = 128, .n = n})));
    add(grouped(with_epilogue(EpilogueKind::gated, plain(scaling, {.m = 128, .n = 256}))));
    add(gathering(plain(scaling, {.m = 128, .n = 256})));
    // With block scales the result is FP8, so a tile must hold a whole group of each half.
    if (scaling == epilogue) add(gathering(plain(scaling, {.m = 128, .n = 128})));
    for (const int m : {16, 32, 64}) add(grouped(swap_ab(scaling, {.m = m, .n = 64})));
    for (const DType x : {bf16, f16}) {
      for (const int m : {16, 32}) add(grouped(swap_ab(scaling, {.m = m, .n = 64}, {.x = x})));
      for (const int m : {64, 128}) add(grouped(swap_ab(scaling, {.m = m, .n = 128}, {.x = x})));
    }
  }
}

constexpr void list_hopper_floats(auto add) {
  constexpr std::array kSwapABShapes{Shape{.m = 64, .n = 64}, Shape{.m = 64, .n = 128},
                                     Shape{.m = 128, .n = 128}};
  for (const DType dtype : {bf16, f16, f32}) {
    for (const int n : {256, 192, 128, 64}) add(unscaled(Family::sm90, {.m = 128, .n = n}, dtype));
    add(unscaled(Family::sm90_swap_ab, {.m = 16, .n = 64}, dtype));
    add(unscaled(Family::sm90_swap_ab, {.m = 32, .n = 64, .blocks_per_sm = 2}, dtype));
    for (const Shape shape : kSwapABShapes) add(unscaled(Family::sm90_swap_ab, shape, dtype));
  }
  // For a small result with a long K, where adding up larger tiles' parts takes too long.
  for (const DType dtype : {bf16, f16}) {
    add(with_stream_k(unscaled(Family::sm90, {.m = 64, .n = 64}, dtype)));
  }
  for (const int n : {128, 64}) add(bf16x3(Family::sm90, {.m = 128, .n = n}));
  add(bf16x3(Family::sm90_swap_ab, {.m = 32, .n = 64}));
  for (const Shape shape : kSwapABShapes) add(bf16x3(Family::sm90_swap_ab, shape));
}

constexpr void list_portable_fp8(auto add) {
  add(fp8_mma({.m = 128, .n = 128}, /*warps=*/8, /*stages=*/4));
  add(fp8_mma({.m = 64, .n = 64}, /*warps=*/4, /*stages=*/5));
  add(with_epilogue(EpilogueKind::fused, fp8_mma({.m = 128, .n = 128}, /*warps=*/8, /*stages=*/4)));
  add(with_epilogue(EpilogueKind::gated, fp8_mma({.m = 128, .n = 256}, /*warps=*/8, /*stages=*/4)));
}

constexpr void list_portable(auto add) {
  for (const DType x : {e4m3, bf16, f16}) add(mma(epilogue, {.x = x}));
  for (const DType w : {e4m3, e5m2}) {
    for (const DType x : {e4m3, e5m2, bf16, f16, f32}) add(mma(k_loop, {.x = x, .w = w}));
  }
  for (const DType dtype : {bf16, f16, f32}) add(unscaled_mma(dtype));
  for (const DType x : {e4m3, bf16, f16, f32}) add(stream({.x = x}));
  for (const DType x : {bf16, f16}) add(stream({.x = x, .w = e5m2}));
  add(Kernel{.family = Family::portable_fma, .tile = {.m = 64, .n = 64, .k = 16}, .warps = 8});
}

// Order matters to accum="invariant" alone, which sums as the first kernel that can run does.
constexpr void list_all(auto add) {
  list_hopper_fp8(add);
  list_hopper_quantizing(add);
  list_hopper_fused(add);
  list_hopper_weight_only(add);
  list_hopper_fine(add);
  list_hopper_unaligned(add);
  list_hopper_grouped(add);
  list_hopper_floats(add);
  list_portable_fp8(add);
  list_portable(add);
  for (const Family family : {Family::torch_scaled_mm, Family::torch_linear}) {
    add(handed_over(family));
  }
  for (const Family family : {Family::cpu_panel, Family::cpu_dot}) {
    for (const CpuIsa isa : {CpuIsa::avx512, CpuIsa::avx2, CpuIsa::generic}) add(cpu(family, isa));
  }
}

constexpr int count() {
  int count = 0;
  list_all([&](const Kernel&) { ++count; });
  return count;
}

inline constexpr auto kKernels = [] {
  std::array<Kernel, count()> kernels{};
  int id = 0;
  list_all([&](const Kernel& kernel) { kernels.at(id++) = kernel; });
  return kernels;
}();

}  // namespace catalogue

using catalogue::kKernels;

}  // namespace mirgemm
