#include "plan/shortlist.h"

#include <fnmatch.h>

#include <sstream>
#include <utility>

#include "config/name.h"
#include "cpu/family.h"
#include "handover/family.h"
#include "portable/family.h"
#include "sm90/family.h"

namespace mirgemm::plan {
namespace {

struct Offer {
  Candidate candidate;
  std::string name;
};

const std::vector<Offer>& all_offers() {
  static const auto offers = [] {
    std::vector<Offer> list;
    for (int id = 0; id < std::ssize(kKernels); ++id) {
      for (const Backend* backend :
           {&sm90::backend(), &portable::backend(), &handover::backend(), &cpu::backend()}) {
        for (const Candidate& candidate : backend->candidates(id)) {
          list.push_back({.candidate = candidate, .name = name_of(candidate)});
        }
      }
    }
    return list;
  }();
  return offers;
}

// `pattern` is globs, with spaces between them.
bool matches_any(const std::string& pattern, const std::string& name) {
  std::istringstream globs(pattern);
  for (std::string glob; globs >> glob;) {
    if (fnmatch(glob.c_str(), name.c_str(), 0) == 0) return true;
  }
  return false;
}

}  // namespace

Shortlist::Shortlist(std::string pattern) : pattern_(std::move(pattern)) {
  for (const auto& [candidate, name] : all_offers()) {
    if (pattern_.empty() || matches_any(pattern_, name)) {
      candidates_.push_back(candidate);
    }
  }
}

const Shortlist& Shortlist::all() {
  static const Shortlist list("");
  return list;
}

}  // namespace mirgemm::plan
