#include "plan/candidate.h"

namespace mirgemm {

const char* name_of(Family family) {
  switch (family) {
    case Family::sm90: return "sm90";
    case Family::sm90_swap_ab: return "sm90_swap_ab";
    case Family::portable_mma: return "portable_mma";
    case Family::portable_stream: return "portable_stream";
    case Family::portable_fma: return "portable_fma";
    case Family::cpu_dot: return "cpu_dot";
    case Family::cpu_panel: return "cpu_panel";
  }
  return "";
}

const char* name_of(Scaling scaling) {
  switch (scaling) {
    case Scaling::none: return "none";
    case Scaling::epilogue: return "epilogue";
    case Scaling::k_loop: return "k_loop";
    case Scaling::operand: return "operand";
  }
  return "";
}

const char* name_of(CpuIsa isa) {
  switch (isa) {
    case CpuIsa::generic: return "generic";
    case CpuIsa::avx2: return "avx2";
    case CpuIsa::avx512: return "avx512";
  }
  return "";
}

std::string Candidate::name() const {
  const Kernel& entry = kernel();
  if (!entry.is_cuda()) {
    return std::string("cpu_") + name_of(entry.isa) +
           (entry.family == Family::cpu_dot ? "_dot" : "_panel");
  }
  std::string name = name_of(entry.family);
  const auto append = [&](const std::string& part) { name += '_' + part; };
  append(std::to_string(entry.tile.m) + 'x' + std::to_string(entry.tile.n));
  if (entry.scaling == Scaling::none) {
    append(entry.rounds_to_tf32() ? "tf32" : name_of(entry.w));
  } else if (entry.uses_tensor_cores()) {
    append(entry.quantizes ? "float" : name_of(entry.x));
    append(name_of(entry.w));
    append(name_of(entry.scaling));
  }
  if (entry.is_fine()) {
    append("by" + std::to_string(entry.grain.w_rows) + 'x' + std::to_string(entry.grain.cols));
  }
  if (entry.is_fast) append("fast");
  if (entry.pingpong) append("pingpong");
  if (entry.aligns) append("unaligned");
  if (entry.grouped) append("grouped");
  if (entry.blocks_per_sm > 1) append('b' + std::to_string(entry.blocks_per_sm));
  if (entry.is_hopper()) append((split_k > 1 ? 's' : 'c') + std::to_string(cluster()));
  return name;
}

}  // namespace mirgemm
