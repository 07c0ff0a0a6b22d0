// The Hopper back end.
#pragma once

#include "config/backend.h"

namespace mirgemm::sm90 {

const Backend& backend();

}  // namespace mirgemm::sm90
