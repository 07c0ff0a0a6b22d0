#include "sm90/gemm.cuh"

namespace mirgemm::sm90 {

template struct Unit<Family::sm90_swap_ab, Scaling::k_loop>;

}  // namespace mirgemm::sm90
