// The routines for any processor.
#include "cpu/routines.h"
#include "cpu/simd/all.h"

namespace mirgemm::cpu {

constinit const Routines kGenericRoutines = generic::kRoutines;

}  // namespace mirgemm::cpu
