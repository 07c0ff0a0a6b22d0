// Every compiled kernel. This one list drives instantiation, the planner and the tests.
#pragma once

#include <array>
#include <string>

#include "plan/kernel.h"

namespace mirgemm {
namespace catalogue {

using enum DType;
using enum Scaling;

struct Types {
  DType x = e4m3;
  DType w = e4m3;
};

constexpr Kernel sm90(Scaling scaling, int tile_n, Types types = {}) {
  // Stages take the shared memory that the epilogue can spare: see sm90/layout.h.
  constexpr int kPipelineBytes = 196 * 1024;
  constexpr int kMostStages = 8;
  const Tile tile{.m = 128, .n = tile_n, .k = 128};
  const int stages = kPipelineBytes / ((tile.m + tile.n) * tile.k);
  return {.family = Family::sm90,
          .x = types.x,
          .w = types.w,
          .scaling = scaling,
          .tile = tile,
          .warps = 12,
          .stages = stages < kMostStages ? stages : kMostStages};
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

constexpr Kernel stream(Types types) {
  return {.family = Family::portable_stream,
          .x = types.x,
          .w = types.w,
          .tile = {.m = 16, .n = 32, .k = 128},
          .warps = 8};
}

constexpr Kernel cpu(Family family, CpuIsa isa) { return {.family = family, .isa = isa}; }

// Order matters to accum="invariant" alone, which sums as the first kernel that can run does.
inline constexpr std::array kKernels{
    sm90(epilogue, 256),
    sm90(epilogue, 224),
    sm90(epilogue, 192),
    sm90(epilogue, 176),
    sm90(epilogue, 160),
    sm90(epilogue, 144),
    sm90(epilogue, 128),
    sm90(epilogue, 96),
    sm90(epilogue, 64),
    sm90(k_loop, 256),
    sm90(k_loop, 224),
    sm90(k_loop, 192),
    sm90(k_loop, 176),
    sm90(k_loop, 160),
    sm90(k_loop, 144),
    sm90(k_loop, 128),
    sm90(k_loop, 96),
    sm90(k_loop, 64),
    sm90(k_loop, 192, {.x = e4m3, .w = e5m2}),
    sm90(k_loop, 192, {.x = e5m2, .w = e4m3}),
    sm90(k_loop, 192, {.x = e5m2, .w = e5m2}),

    mma(epilogue, {.x = e4m3}),
    mma(epilogue, {.x = bf16}),
    mma(epilogue, {.x = f16}),
    mma(k_loop, {.x = e4m3}),
    mma(k_loop, {.x = e5m2}),
    mma(k_loop, {.x = bf16}),
    mma(k_loop, {.x = f16}),
    mma(k_loop, {.x = f32}),
    mma(k_loop, {.x = e4m3, .w = e5m2}),
    mma(k_loop, {.x = e5m2, .w = e5m2}),
    mma(k_loop, {.x = bf16, .w = e5m2}),
    mma(k_loop, {.x = f16, .w = e5m2}),
    mma(k_loop, {.x = f32, .w = e5m2}),

    stream({.x = e4m3}),
    stream({.x = bf16}),
    stream({.x = f16}),
    stream({.x = f32}),
    stream({.x = bf16, .w = e5m2}),
    stream({.x = f16, .w = e5m2}),

    Kernel{.family = Family::portable_fma, .tile = {.m = 64, .n = 64, .k = 16}, .warps = 8},

    cpu(Family::cpu_panel, CpuIsa::avx512),
    cpu(Family::cpu_panel, CpuIsa::avx2),
    cpu(Family::cpu_panel, CpuIsa::generic),
    cpu(Family::cpu_dot, CpuIsa::avx512),
    cpu(Family::cpu_dot, CpuIsa::avx2),
    cpu(Family::cpu_dot, CpuIsa::generic),
};

}  // namespace catalogue

using catalogue::kKernels;

// One way to run a problem.
struct Candidate {
  int kernel_id = 0;  // in kKernels

  // Blocks in a cluster: 1, or on Hopper 2, one above the other, that share their loads of w. It
  // is a launch parameter, not a compiled one.
  int cluster = 1;

  [[nodiscard]] constexpr const Kernel& kernel() const { return kKernels[kernel_id]; }

  // Such as "sm90_128x256_e4m3_e4m3_epilogue_c2" or "cpu_avx2_dot".
  [[nodiscard]] std::string name() const;
};

template <typename Visit>
constexpr void for_each_candidate(Visit visit) {
  for (int id = 0; id < static_cast<int>(kKernels.size()); ++id) {
    visit(Candidate{.kernel_id = id});
    if (kKernels[id].family == Family::sm90) visit(Candidate{.kernel_id = id, .cluster = 2});
  }
}

const char* name_of(Family family);
const char* name_of(Scaling scaling);
const char* name_of(CpuIsa isa);

}  // namespace mirgemm
