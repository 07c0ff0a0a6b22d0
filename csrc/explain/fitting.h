// What `python -m benchmarks.refit` needs to know of the cost model.
#pragma once

#include <string>

#include "config/backend.h"

namespace mirgemm::explain {

// The value of each fitted constant, as JSON.
std::string constants_json();

// Throws if there is no such constant.
void set_constant(const std::string& name, double value);

// As JSON, for each of the candidates that `names` lists with spaces between them, and that can run
// the problem: its estimate, and the derivative of that by the logarithm of each constant.
std::string slopes_json(const Problem& problem, const DeviceInfo& device, const std::string& names);

}  // namespace mirgemm::explain
