// The candidates that the planner may choose from.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "config/candidate.h"

namespace mirgemm::plan {

class Shortlist {
 public:
  // Those whose names match a glob, in the catalogue's order. An empty one matches all.
  explicit Shortlist(std::string pattern);

  static const Shortlist& all();

  [[nodiscard]] const std::string& pattern() const { return pattern_; }
  [[nodiscard]] std::span<const Candidate> candidates() const { return candidates_; }

 private:
  std::string pattern_;
  std::vector<Candidate> candidates_;
};

}  // namespace mirgemm::plan
