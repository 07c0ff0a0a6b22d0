#pragma once

namespace mirgemm::gpu {

// The compute capability, as 10 * major + minor, of the portable code that this build runs on the
// current device. It is 0 if there is none.
int code_capability();

// How many clusters of blocks that each fill an SM the current Hopper device runs at once.
int resident_clusters(int cluster_blocks, int shared_bytes);

}  // namespace mirgemm::gpu
