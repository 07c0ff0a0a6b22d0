// Which weights an expert block's small kernels prefetch for its products.
//
// For a few tokens, each product takes microseconds, and memory idles for about as long while one
// kernel ends and the next one finds its tiles. The kernels before them can fill those gaps.
#pragma once

#include "core/choices.h"
#include "core/device.h"

namespace mirgemm::ops {

struct ExpertsPrefetch {
  WeightPrefetch first_in_dispatch;
  WeightPrefetch second_in_dispatch;
  WeightPrefetch second_in_gating;
};

ExpertsPrefetch plan_prefetch(const Choices& choices, const Operand& first, const Operand& second,
                              const DeviceInfo& device);

}  // namespace mirgemm::ops
