// The experts that a router has chosen for each token.
#pragma once

#include <cstdint>

#include "core/divisor.h"
#include "core/operand.h"

namespace mirgemm {

// A matrix of int32 or int64, with any strides.
struct Integers {
  const void* data = nullptr;
  bool is_int64 = false;
  int64_t row_stride = 0;
  int64_t col_stride = 0;

  [[nodiscard]] MIRGEMM_HD int64_t at(int64_t row, int64_t col) const {
    const int64_t index = (row * row_stride) + (col * col_stride);
    return is_int64 ? static_cast<const int64_t*>(data)[index]
                    : static_cast<const int32_t*>(data)[index];
  }
};

inline constexpr uint32_t kNoExpert = UINT32_MAX;

// Choices are numbered token by token. There are fewer than 2^31, and any id is legal.
struct Choices {
  Integers ids;  // [tokens, top_k]
  Integers map;  // one row, of each id's expert; without data, an id is its expert
  int64_t mapped_ids = 0;
  uint32_t tokens = 0;
  uint32_t top_k = 0;
  Divisor by_top_k{1};
  uint32_t experts = 0;

  [[nodiscard]] MIRGEMM_HD uint32_t count() const { return tokens * top_k; }

  [[nodiscard]] MIRGEMM_HD int64_t id(uint32_t choice) const {
    const uint32_t token = choice / by_top_k;
    return ids.at(token, choice - (token * top_k));
  }

  // Or kNoExpert.
  [[nodiscard]] MIRGEMM_HD uint32_t expert_of(int64_t id) const {
    if (map.data != nullptr) id = id >= 0 && id < mapped_ids ? map.at(0, id) : -1;
    return static_cast<uint64_t>(id) < experts ? static_cast<uint32_t>(id) : kNoExpert;
  }
};

}  // namespace mirgemm
