#include "explain/targets.h"

#include <array>
#include <stdexcept>
#include <string>

#include "explain/text.h"

namespace mirgemm::explain {
namespace {

// What a data sheet says about a GPU that is not a Hopper.
struct DataSheet {
  int capability;
  int sms;
  int shared_kib_per_block;
  double memory_gb_per_s;
  double boost_ghz;

  [[nodiscard]] constexpr DeviceInfo device() const {
    return {.is_cuda = true,
            .processors = sms,
            .capability = capability,
            .code_capability = capability,
            .shared_bytes_per_block = shared_kib_per_block * 1024,
            .memory_bytes_per_cycle = memory_gb_per_s / boost_ghz};
  }
};

constexpr DataSheet kL40s{.capability = 89,
                          .sms = 142,
                          .shared_kib_per_block = 99,
                          .memory_gb_per_s = 864,
                          .boost_ghz = 2.52};
constexpr DataSheet kRtx4090{.capability = 89,
                             .sms = 128,
                             .shared_kib_per_block = 99,
                             .memory_gb_per_s = 1008,
                             .boost_ghz = 2.52};
constexpr DataSheet kRtx5090{.capability = 120,
                             .sms = 170,
                             .shared_kib_per_block = 99,
                             .memory_gb_per_s = 1792,
                             .boost_ghz = 2.41};
constexpr DataSheet kB200{.capability = 100,
                          .sms = 148,
                          .shared_kib_per_block = 227,
                          .memory_gb_per_s = 7700,
                          .boost_ghz = 1.965};

struct Target {
  std::string_view name;
  DeviceInfo device;
};

constexpr auto kTargets = std::to_array<Target>({{"h100", kH100},
                                                 {"a100", kA100},
                                                 {"l40s", kL40s.device()},
                                                 {"rtx4090", kRtx4090.device()},
                                                 {"rtx5090", kRtx5090.device()},
                                                 {"b200", kB200.device()}});

}  // namespace

DeviceInfo target_named(std::string_view name) {
  std::string names;
  for (const Target& target : kTargets) {
    if (target.name == name) return target.device;
    names += words(names.empty() ? "" : ", ", '"', target.name, '"');
  }
  throw std::runtime_error(words("mirgemm: target must be one of ", names, ", got \"", name, '"'));
}

}  // namespace mirgemm::explain
