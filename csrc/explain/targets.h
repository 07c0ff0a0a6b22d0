// The GPUs that can be planned for without being there.
#pragma once

#include <string_view>

#include "core/device.h"

namespace mirgemm::explain {

// Throws for a name that is no target's.
DeviceInfo target_named(std::string_view name);

}  // namespace mirgemm::explain
