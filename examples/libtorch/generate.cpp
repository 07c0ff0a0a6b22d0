// Continues a list of token ids with a model that package.py compiled. It needs no Python.

#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <charconv>
#include <cstdint>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

int64_t parse_below(const std::string& text, int64_t limit, const std::string& name) {
  int64_t value = -1;
  const char* const end = text.data() + text.size();
  if (std::from_chars(text.data(), end, value).ptr != end || value < 0 || value >= limit) {
    throw std::invalid_argument(name + " must be from 0 to " + std::to_string(limit - 1) +
                                ", but is " + text);
  }
  return value;
}

void continue_prompt(const char* package, const char* count_text, std::span<char*> prompt_text) {
  const c10::InferenceMode inference;
  torch::inductor::AOTIModelPackageLoader model(package);
  const auto metadata = model.get_metadata();
  const c10::Device device(metadata.at("AOTI_DEVICE_KEY"));

  // A compiled model does not check its inputs.
  const int64_t vocabulary = std::stoll(metadata.at("vocabulary"));
  const int64_t room = std::stoll(metadata.at("context")) - std::ssize(prompt_text);
  if (room < 1) throw std::invalid_argument("the prompt fills the model's context");
  const int64_t count = parse_below(count_text, room + 1, "COUNT");
  std::vector<int64_t> prompt;
  for (const char* id : prompt_text) prompt.push_back(parse_below(id, vocabulary, "a token id"));

  at::Tensor tokens = at::tensor(prompt).to(device).unsqueeze(0);
  for (int64_t step = 0; step < count; ++step) {
    const at::Tensor next = model.run({tokens}).front().argmax(-1, /*keepdim=*/true);
    tokens = at::cat({tokens, next}, 1);
    std::cout << next.item<int64_t>() << '\n' << std::flush;
  }
}

}  // namespace

int main(int argc, char** argv) {
  const std::span arguments(argv, argc);
  if (arguments.size() < 4) {
    std::cerr << "usage: generate PACKAGE COUNT TOKEN_ID...\n";
    return EXIT_FAILURE;
  }
  try {
    continue_prompt(arguments[1], arguments[2], arguments.subspan(3));
  } catch (const std::exception& error) {
    std::cerr << "generate: " << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
