// Division by a number that is fixed at launch, as one multiplication and one shift. A GPU needs
// some twenty dependent instructions for the general case.
#pragma once

#include <bit>
#include <cstdint>

#include "core/math.h"

namespace mirgemm {

class Divisor {
 public:
  // From 1 to 2^31 - 1.
  constexpr explicit Divisor(uint32_t divisor)
      : shift_(31 + std::bit_width(divisor - 1)),
        multiplier_(static_cast<uint32_t>(ceil_div(uint64_t{1} << shift_, divisor))) {}

  // Exact for every dividend below 2^31.
  friend MIRGEMM_HD constexpr uint32_t operator/(uint32_t dividend, Divisor divisor) {
    return static_cast<uint32_t>((uint64_t{dividend} * divisor.multiplier_) >> divisor.shift_);
  }

 private:
  uint32_t shift_;
  uint32_t multiplier_;
};

}  // namespace mirgemm
