#include "core/divisor.h"

#include <initializer_list>

#include "expect.h"

namespace {

// The multiplier's error grows with the dividend, and shows first just below a multiple.
void divides_exactly(uint32_t divisor) {
  constexpr uint32_t kLargest = INT32_MAX;
  const uint32_t last_multiple = kLargest / divisor * divisor;
  for (const uint32_t dividend :
       {0U, 1U, divisor - 1, divisor, last_multiple - 1, last_multiple, kLargest}) {
    EXPECT(dividend / mirgemm::Divisor(divisor) == dividend / divisor);
  }
}

}  // namespace

int main() {
  for (uint32_t divisor = 1; divisor < 100000; ++divisor) divides_exactly(divisor);
  for (int bit = 17; bit < 31; ++bit) {
    for (const int offset : {-1, 0, 1, 12345}) divides_exactly((1U << bit) + offset);
  }
  divides_exactly(INT32_MAX);
}
