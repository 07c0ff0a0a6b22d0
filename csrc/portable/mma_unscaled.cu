#include "portable/mma.cuh"

namespace mirgemm::portable {

template struct Unit<Family::portable_mma, Scaling::none>;

}  // namespace mirgemm::portable
