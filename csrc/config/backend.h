// What a back end tells the planner: which candidates it has, which calls each can run, at what
// cost, and how to launch it. Each back end implements this in its family.cpp.
#pragma once

#include <cstdint>
#include <vector>

#include "config/candidate.h"
#include "core/device.h"
#include "core/problem.h"
#include "core/runtime.h"
#include "core/stream_k.h"
#include "core/tile_schedule.h"

namespace mirgemm {

// Of one block of a GPU kernel.
struct Resources {
  int threads = 0;
  int stages = 0;
  int shared_bytes = 0;
  int registers = 0;  // of one thread on sm_90, at most
};

// The two times that overlap in a GPU kernel, in cycles. The longer one bounds the call.
struct Load {
  double arithmetic = 0;
  double memory = 0;
};

struct Plan {
  Candidate candidate;
  TileSchedule schedule{};  // over the tiles of whole clusters; with a routing, only an estimate
  StreamK stream_k{};
  int64_t blocks = 0;
  bool is_persistent = false;  // its blocks go on from tile to tile, at most one on each SM
  double cycles = 0;           // estimated; only differences between candidates matter
  double skew_cycles = 0;      // of those, what is due to the chance of an uneven routing
  Load load{};
};

// The obstacle of a candidate whose order of summation suits only some sizes of M.
inline constexpr const char* kNotInvariant = "invariant sums need a kernel that suits every M";
inline constexpr const char* kOneWeight = "takes only one weight at a time";

class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  // The ways in which it can launch a catalogued kernel: none if that is another back end's.
  [[nodiscard]] virtual std::vector<Candidate> candidates(int kernel_id) const = 0;

  [[nodiscard]] virtual Resources resources(const Candidate& candidate) const = 0;

  // Why the candidate cannot run the problem, or null if it can. With accum="invariant" the answer
  // must not depend on M.
  [[nodiscard]] virtual const char* obstacle(const Candidate& candidate, const Problem& problem,
                                             const DeviceInfo& device) const = 0;

  // Whether the planner weighs the candidate on this device without being forced to. Tests force
  // another GPU's candidates on whichever device can run them.
  [[nodiscard]] virtual bool suits(const Candidate& /*candidate*/,
                                   const DeviceInfo& /*device*/) const {
    return true;
  }

  // The grid and the cost of a candidate that has no obstacle.
  [[nodiscard]] virtual Plan lay_out(const Candidate& candidate, const Problem& problem,
                                     const DeviceInfo& device) const = 0;

  virtual void launch(const Problem& problem, const Plan& plan, Runtime& runtime) const = 0;
};

}  // namespace mirgemm
