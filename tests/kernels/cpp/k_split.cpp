#include "core/k_split.h"

#include <initializer_list>

#include "expect.h"

using mirgemm::KSplit;
using mirgemm::StepRange;

int main() {
  for (const uint32_t steps : {1U, 2U, 3U, 7U, 8U, 9U, 56U, 113U, 1U << 25}) {
    for (uint32_t parts = 1; parts <= 8; ++parts) {
      const KSplit split(steps, parts);
      uint32_t next = 0;
      for (uint32_t part = 0; part < parts; ++part) {
        const StepRange range = split[part];
        EXPECT(range.first == next);
        EXPECT(range.count >= steps / parts && range.count <= mirgemm::ceil_div(steps, parts));
        next += range.count;
      }
      EXPECT(next == steps);
    }
  }
}
