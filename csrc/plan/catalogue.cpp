#include "plan/catalogue.h"

#include <sstream>

namespace mirgemm {

const char* name_of(Family family) {
  switch (family) {
    case Family::sm90: return "sm90";
    case Family::portable_mma: return "portable_mma";
    case Family::portable_stream: return "portable_stream";
    case Family::portable_fma: return "portable_fma";
    case Family::cpu_dot: return "cpu_dot";
    case Family::cpu_panel: return "cpu_panel";
  }
  return "";
}

const char* name_of(Scaling scaling) {
  return scaling == Scaling::epilogue ? "epilogue" : "k_loop";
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
  std::ostringstream name;
  if (!entry.is_cuda()) {
    name << "cpu_" << name_of(entry.isa) << (entry.family == Family::cpu_dot ? "_dot" : "_panel");
    return name.str();
  }
  name << name_of(entry.family) << '_' << entry.tile.m << 'x' << entry.tile.n;
  if (entry.uses_tensor_cores()) {
    name << '_' << name_of(entry.x) << '_' << name_of(entry.w) << '_' << name_of(entry.scaling);
  }
  if (entry.family == Family::sm90) name << "_c" << cluster;
  return name.str();
}

}  // namespace mirgemm
