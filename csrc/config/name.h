// The names of kernels, as `explain`, the tests and a profile show them.
#pragma once

#include <string>

#include "config/candidate.h"
#include "config/kernel.h"

namespace mirgemm {

constexpr const char* name_of(Family family) {
  switch (family) {
    case Family::sm90: return "sm90";
    case Family::sm90_swap_ab: return "sm90_swap_ab";
    case Family::portable_fp8: return "portable_fp8";
    case Family::portable_mma: return "portable_mma";
    case Family::portable_stream: return "portable_stream";
    case Family::portable_fma: return "portable_fma";
    case Family::cpu_dot: return "cpu_dot";
    case Family::cpu_panel: return "cpu_panel";
    case Family::torch_scaled_mm: return "torch_scaled_mm";
    case Family::torch_linear: return "torch_linear";
  }
  return "";
}

constexpr const char* name_of(Scaling scaling) {
  switch (scaling) {
    case Scaling::none: return "none";
    case Scaling::epilogue: return "epilogue";
    case Scaling::k_loop: return "k_loop";
    case Scaling::operand: return "operand";
  }
  return "";
}

constexpr const char* name_of(CpuIsa isa) {
  switch (isa) {
    case CpuIsa::generic: return "generic";
    case CpuIsa::avx2: return "avx2";
    case CpuIsa::avx512: return "avx512";
  }
  return "";
}

// Such as "sm90_128x256_e4m3_e4m3_epilogue". A GPU kernel's function has this name too.
inline std::string name_of(const Kernel& kernel) {
  if (kernel.is_handed_over()) return name_of(kernel.family);
  if (kernel.is_cpu()) {
    return std::string("cpu_") + name_of(kernel.isa) +
           (kernel.family == Family::cpu_dot ? "_dot" : "_panel");
  }
  std::string name = name_of(kernel.family);
  const auto append = [&](const std::string& part) { name += '_' + part; };
  append(std::to_string(kernel.tile.m) + 'x' + std::to_string(kernel.tile.n));
  if (kernel.scaling == Scaling::none) {
    append(kernel.rounds_to_tf32() ? "tf32" : name_of(kernel.w));
  } else if (kernel.uses_tensor_cores()) {
    append(kernel.quantizes() ? "float" : name_of(kernel.x));
    append(name_of(kernel.w));
    append(name_of(kernel.scaling));
  }
  if (kernel.is_fine()) {
    append("by" + std::to_string(kernel.grain.w_rows) + 'x' + std::to_string(kernel.grain.cols));
  }
  if (kernel.mainloop_quantizes()) append("resident");
  if (kernel.is_deep) append("deep");
  if (kernel.is_fast()) append("fast");
  if (kernel.is_pingpong()) append("pingpong");
  if (kernel.fuses()) append(kernel.is_gated() ? "gated" : "fused");
  if (kernel.aligns()) append("unaligned");
  if (kernel.w_is_transposed) append("transposed");
  if (kernel.gathers()) append("gathering");
  if (kernel.is_grouped()) append("grouped");
  if (kernel.blocks_per_sm > 1) append('b' + std::to_string(kernel.blocks_per_sm));
  return name;
}

// Its kernel's name. On Hopper its cluster follows: "_c2" for a pair, "_s3" for K split three ways,
// and "_c1" for neither. With stream-K, "_k" takes the place of "_c", or "_r" if a second kernel
// adds up the parts.
inline std::string name_of(const Candidate& candidate) {
  const Kernel& kernel = candidate.kernel();
  if (!kernel.is_hopper()) return name_of(kernel);
  const char* cut = candidate.reduces_apart ? "_r" : "_k";
  const char* unsplit = candidate.is_stream_k ? cut : "_c";
  return name_of(kernel) + (candidate.split_k > 1 ? "_s" : unsplit) +
         std::to_string(candidate.cluster());
}

}  // namespace mirgemm
