// Why an operator copies an operand before the kernel reads it.
#pragma once

#include <cstdint>

namespace mirgemm::explain {

enum class Copy : uint8_t {
  none,
  unaligned,        // no kernel could load it 16 bytes at a time
  columns,          // only along its columns, which the kernels for this call cannot read
  uneven_rows,      // to make one matrix of all its rows
  uneven_matrices,  // no one stride leads from each to the next
};

struct Copies {
  Copy x = Copy::none;
  Copy w = Copy::none;
};

}  // namespace mirgemm::explain
