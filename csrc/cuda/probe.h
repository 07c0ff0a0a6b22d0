#pragma once

namespace mirgemm::gpu {

// Whether this build holds portable code that the current device can run.
bool device_has_code();

}  // namespace mirgemm::gpu
