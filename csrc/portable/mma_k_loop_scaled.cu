#include "portable/mma.cuh"

namespace mirgemm::portable {

template void launch_mma<Scaling::k_loop>(const Problem&, const Plan&, const Runtime&);
template int mma_blocks_per_sm<Scaling::k_loop>(int);

}  // namespace mirgemm::portable
