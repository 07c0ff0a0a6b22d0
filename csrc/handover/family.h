// Hands a product to PyTorch, on GPUs for which no kernel here is tuned.
#pragma once

#include "config/backend.h"

namespace mirgemm::handover {

const Backend& backend();

}  // namespace mirgemm::handover
