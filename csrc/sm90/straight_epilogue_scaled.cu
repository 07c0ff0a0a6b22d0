#include "sm90/gemm.cuh"

namespace mirgemm::sm90 {

template struct Unit<Family::sm90, Scaling::epilogue>;

}  // namespace mirgemm::sm90
