#include "plan/shortlist.h"

#include <fnmatch.h>

#include <utility>

namespace mirgemm::plan {

Shortlist::Shortlist(std::string pattern) : pattern_(std::move(pattern)) {
  for_each_candidate([&](const Candidate& candidate) {
    if (pattern_.empty() || fnmatch(pattern_.c_str(), candidate.name().c_str(), 0) == 0) {
      candidates_.push_back(candidate);
    }
  });
}

const Shortlist& Shortlist::all() {
  static const Shortlist list("");
  return list;
}

}  // namespace mirgemm::plan
