#include "portable/mma.cuh"

namespace mirgemm::portable {

template void launch_mma<Scaling::epilogue>(const Problem&, const Plan&, const Runtime&);
template int mma_blocks_per_sm<Scaling::epilogue>(int);

}  // namespace mirgemm::portable
