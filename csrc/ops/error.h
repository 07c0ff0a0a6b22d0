// Errors that reach Python as RuntimeError.
#pragma once

#include <sstream>
#include <stdexcept>

namespace mirgemm::ops {

// Throws with the parts joined. Callers test first, so that a good call formats nothing.
template <typename... Parts>
[[noreturn, gnu::cold]] void fail(const Parts&... parts) {
  std::ostringstream message;
  message << "mirgemm: ";
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

}  // namespace mirgemm::ops
