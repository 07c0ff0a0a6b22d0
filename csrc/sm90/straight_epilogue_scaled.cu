#include "sm90/gemm.cuh"

namespace mirgemm::sm90 {

template void launch<Family::sm90, Scaling::epilogue>(const Params&, const Plan&, const Runtime&);

}  // namespace mirgemm::sm90
