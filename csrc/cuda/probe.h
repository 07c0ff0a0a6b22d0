#pragma once

namespace mirgemm::gpu {

// Whether this build holds portable code that the current device can run.
bool device_has_code();

// How many clusters of blocks that each fill an SM the current Hopper device runs at once.
int resident_clusters(int cluster_blocks, int shared_bytes);

}  // namespace mirgemm::gpu
