#include "portable/mma.cuh"

namespace mirgemm::portable {

template struct Unit<Family::portable_mma, Scaling::epilogue>;

}  // namespace mirgemm::portable
