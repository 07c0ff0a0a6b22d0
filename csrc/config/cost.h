// What the back ends' cost models are made of.
#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

#include "config/kernel.h"
#include "core/problem.h"

namespace mirgemm {

// A constant that was fitted to measured times. Each is listed by its name, so that
// `python -m benchmarks.refit` can vary it, and write its new value into the source.
class Fitted {
 public:
  Fitted(const char* name, double value) noexcept : name_(name), value_(value) {
    all().push_back(this);
  }
  Fitted(const Fitted&) = delete;
  Fitted& operator=(const Fitted&) = delete;

  static std::vector<Fitted*>& all() {
    static std::vector<Fitted*> constants;
    return constants;
  }

  [[nodiscard]] const char* name() const { return name_; }
  operator double() const { return value_; }

  // Only for refitting: no other thread may plan meanwhile.
  void set(double value) { value_ = value; }

 private:
  const char* name_;
  double value_;
};

#define MIRGEMM_FITTED(name, value) ::mirgemm::Fitted name(#name, value)

constexpr double real(int64_t value) { return static_cast<double>(value); }

constexpr double flops_of(const Tile& tile) { return 2 * real(tile.m) * tile.n * tile.k; }

// The larger of two times that overlap, and a little more when they are close.
inline double overlapped(double a, double b) {
  const auto fourth_power = [](double value) { return value * value * value * value; };
  return std::sqrt(std::sqrt(fourth_power(a) + fourth_power(b)));
}

// How many experts get rows, if each row finds its expert at random.
inline double likely_experts(const Problem& problem) {
  const double experts = real(problem.routing.experts);
  return experts * (1 - std::pow(1 - (1 / experts), real(problem.m())));
}

}  // namespace mirgemm
