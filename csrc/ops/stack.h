// Arguments and results of a boxed kernel.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <string>
#include <type_traits>

namespace mirgemm::ops {

// Reads arguments in schema order and takes ownership of each, so an operator reads them all
// before it checks any. Results overwrite the stack from its start.
class Stack {
 public:
  explicit Stack(StableIValue* values) : next_argument_(values), next_result_(values) {}

  template <typename T>
  T pop() {
    const StableIValue value = *next_argument_++;
    if constexpr (std::is_same_v<T, std::string>) {
      return take_string(torch::stable::detail::to<StringHandle>(value));
    } else {
      return torch::stable::detail::to<T>(value);
    }
  }

  template <typename T>
  void push(const T& result) {
    *next_result_++ = torch::stable::detail::from(result);
  }

 private:
  // PyTorch 2.11's own conversion, and with it TORCH_BOX, leaks every string.
  static std::string take_string(StringHandle handle) {
    size_t length = 0;
    const char* characters = nullptr;
    TORCH_ERROR_CODE_CHECK(torch_string_length(handle, &length));
    TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle, &characters));
    std::string text(characters, length);
    TORCH_ERROR_CODE_CHECK(torch_delete_string(handle));
    return text;
  }

  StableIValue* next_argument_;
  StableIValue* next_result_;
};

}  // namespace mirgemm::ops
