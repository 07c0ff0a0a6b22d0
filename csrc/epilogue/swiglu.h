// silu(gate) * up and its derivatives, for host and device.
#pragma once

#include "epilogue/activation.h"

namespace mirgemm::epilogue {

class Swiglu {
 public:
  MIRGEMM_HD Swiglu(float gate, float up) : gate_(gate), up_(up), sigmoid_(detail::sigmoid(gate)) {}

  [[nodiscard]] MIRGEMM_HD float value() const { return gate_ * sigmoid_ * up_; }

  // From the gradient of the value.
  [[nodiscard]] MIRGEMM_HD float grad_of_up(float grad) const { return gate_ * sigmoid_ * grad; }
  [[nodiscard]] MIRGEMM_HD float grad_of_gate(float grad) const {
    return sigmoid_ * (1.0F + (gate_ * (1.0F - sigmoid_))) * up_ * grad;
  }

 private:
  float gate_;
  float up_;
  float sigmoid_;
};

}  // namespace mirgemm::epilogue
