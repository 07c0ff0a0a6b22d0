// Which rows of x belong to which expert.
#pragma once

#include <cstdint>

#include "core/math.h"

namespace mirgemm {

// Each expert's end row, in the memory of the call's device. A GPU takes these as their running
// maximum, clamped to the rows of x. A CPU is given only offsets that need no such mending.
struct Routing {
  const void* offsets = nullptr;
  bool is_int64 = false;  // and else int32
  int64_t stride = 0;
  int64_t experts = 0;  // below 2^31, and 0 in a dense product

  // Within an expert block. Rows past the last expert's are never read there, so a kernel need not
  // clear them. If `sources` has data, row i of x's values lies at row sources[i] of its memory,
  // whereas its scales are sorted already.
  bool skips_unrouted = false;
  const int32_t* sources = nullptr;

  [[nodiscard]] MIRGEMM_HD bool exists() const { return experts > 0; }

  [[nodiscard]] MIRGEMM_HD int64_t offset(int64_t expert) const {
    return is_int64 ? static_cast<const int64_t*>(offsets)[expert * stride]
                    : static_cast<const int32_t*>(offsets)[expert * stride];
  }

  bool operator==(const Routing&) const = default;
};

}  // namespace mirgemm
