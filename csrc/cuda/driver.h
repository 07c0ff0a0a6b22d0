// Functions of the CUDA driver. They are found at run time, so that the library also loads on a
// machine that has no driver.
#pragma once

#include <cuda.h>

#include <stdexcept>
#include <string>

#include "cuda/status.h"

namespace mirgemm::gpu {

template <typename Signature>
class DriverFunction {
 public:
  explicit DriverFunction(const char* name) : name_(name) {
    constexpr unsigned kAbiVersion = 12040;
    void* address = nullptr;
    check(cudaGetDriverEntryPointByVersion(name, &address, kAbiVersion, cudaEnableDefault, nullptr),
          "looking up a function of the driver");
    if (address == nullptr) {
      throw std::runtime_error(std::string("mirgemm: the CUDA driver is too old for ") + name);
    }
    function_ = reinterpret_cast<Signature*>(address);
  }

  template <typename... Arguments>
  void operator()(Arguments... arguments) const {
    if (const CUresult status = function_(arguments...); status != CUDA_SUCCESS) {
      throw std::runtime_error(std::string("mirgemm: ") + name_ + " failed with driver error " +
                               std::to_string(status));
    }
  }

 private:
  const char* name_;
  Signature* function_;
};

}  // namespace mirgemm::gpu
