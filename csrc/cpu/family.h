// The CPU back end, as the planner sees it.
#pragma once

#include "config/backend.h"

namespace mirgemm::cpu {

const Backend& backend();

}  // namespace mirgemm::cpu
