// The portable CUDA back end, for sm_80 and newer.
#pragma once

#include "config/backend.h"

namespace mirgemm::portable {

const Backend& backend();

}  // namespace mirgemm::portable
