#include "portable/mma.cuh"

namespace mirgemm::portable {

template void launch_mma<Scaling::k_loop>(const Problem&, const Plan&, const Runtime&);

}  // namespace mirgemm::portable
