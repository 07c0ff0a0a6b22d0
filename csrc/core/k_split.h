// How the blocks of a cluster share the K steps of one tile.
#pragma once

#include <cstdint>

#include "core/divisor.h"
#include "core/math.h"

namespace mirgemm {

struct StepRange {
  uint32_t first;
  uint32_t count;
};

// Parts are consecutive and differ by at most one step. With more parts than steps some are empty.
class KSplit {
 public:
  constexpr KSplit(uint32_t steps, uint32_t parts)
      : steps_(steps),
        parts_(parts),
        shorter_(steps / parts),
        longer_parts_(steps % parts),
        parts_divisor_(parts) {}

  [[nodiscard]] MIRGEMM_HD constexpr uint32_t steps() const { return steps_; }
  [[nodiscard]] MIRGEMM_HD constexpr uint32_t parts() const { return parts_; }
  [[nodiscard]] MIRGEMM_HD constexpr Divisor parts_divisor() const { return parts_divisor_; }

  [[nodiscard]] MIRGEMM_HD constexpr StepRange operator[](uint32_t part) const {
    const bool is_longer = part < longer_parts_;
    return {.first = (part * shorter_) + (is_longer ? part : longer_parts_),
            .count = shorter_ + (is_longer ? 1 : 0)};
  }

 private:
  uint32_t steps_;
  uint32_t parts_;
  uint32_t shorter_;
  uint32_t longer_parts_;
  Divisor parts_divisor_;
};

}  // namespace mirgemm
