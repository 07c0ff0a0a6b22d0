#include "portable/mma.cuh"

namespace mirgemm::portable {

template struct Unit<Family::portable_mma, Scaling::k_loop>;

}  // namespace mirgemm::portable
