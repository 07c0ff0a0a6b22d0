// One block's part of a stable counting sort of the choices by expert.
//
// A choice's row is the number of choices with a lower expert, plus the number of earlier ones with
// its own. Each block counts all choices itself, so none waits for another, and the sort needs
// neither a second launch nor memory that was cleared. Experts are taken a window at a time.
#pragma once

#include "core/experts.h"
#include "ptx/warp.cuh"

namespace mirgemm::gpu {

// In shared memory.
class BlockSort {
 public:
  // For all threads of the block, once. Writes the rows of the choices in [begin, end) and those
  // rows' sources, and in block 0 the offsets. Returns where the block can read its rows back.
  __device__ const int32_t* run(const Dispatch& dispatch, uint32_t begin, uint32_t end) {
    const Choices& choices = dispatch.choices;
    uint32_t rows_so_far = 0;
    for (uint32_t first = 0; first < choices.experts; first += kWindow) {
      const Window window{.first = first, .size = min(choices.experts - first, kWindow)};
      for (uint32_t i = threadIdx.x; i < window.size; i += blockDim.x) earlier_[i] = later_[i] = 0;
      __syncthreads();
      count(choices, window, begin);
      __syncthreads();
      if (threadIdx.x < ptx::kWarpSize) rows_so_far = scan(dispatch.offsets, window, rows_so_far);
      __syncthreads();
      rank(dispatch, window, begin, end);
      __syncthreads();
    }
    return end - begin <= kHeldRows ? rows_ : dispatch.rows + begin;
  }

 private:
  static constexpr uint32_t kWindow = 1024;
  static constexpr uint32_t kHeldRows = 1024;

  struct Window {
    uint32_t first;
    uint32_t size;

    // Below `size` only for an expert in the window.
    __device__ uint32_t place_of(uint32_t expert) const { return expert - first; }
  };

  // With many tokens this is most of the sort's instructions, so dense ids have loops of their own.
  __device__ void count(const Choices& choices, Window window, uint32_t begin) {
    const Integers& ids = choices.ids;
    const auto count_dense = [&](const auto* data) {
      count<8>(choices, window, begin, [&](uint32_t choice) -> int64_t { return data[choice]; });
    };
    if (ids.col_stride != 1 || ids.row_stride != choices.top_k) {
      count<1>(choices, window, begin, [&](uint32_t choice) { return choices.id(choice); });
    } else if (ids.is_int64) {
      count_dense(static_cast<const int64_t*>(ids.data));
    } else {
      count_dense(static_cast<const int32_t*>(ids.data));
    }
  }

  // A thread has kLoads ids in flight.
  template <int kLoads, typename Load>
  __device__ void count(const Choices& choices, Window window, uint32_t begin, Load id_of) {
    const uint32_t total = choices.count();
#pragma unroll 1
    for (uint32_t first = threadIdx.x; first < total; first += kLoads * blockDim.x) {
      int64_t ids[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const uint32_t choice = first + (i * blockDim.x);
        ids[i] = choice < total ? id_of(choice) : -1;
      }
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const uint32_t place = window.place_of(choices.expert_of(ids[i]));
        uint32_t* counts = first + (i * blockDim.x) < begin ? earlier_ : later_;
        if (place < window.size) atomicAdd(counts + place, 1);
      }
    }
  }

  // For one warp. Adds each expert's first row to earlier_, and returns the window's end row.
  __device__ uint32_t scan(int32_t* offsets, Window window, uint32_t first_row) {
    // Each lane takes a run of experts. An odd length keeps the lanes in different banks.
    const uint32_t length = ceil_div(window.size, ptx::kWarpSize) | 1;
    const uint32_t begin = ptx::lane_index() * length;
    const uint32_t end = min(begin + length, window.size);
    uint32_t own_rows = 0;
    for (uint32_t i = begin; i < end; ++i) own_rows += earlier_[i] + later_[i];

    const auto plus = [](uint32_t a, uint32_t b) { return a + b; };
    uint32_t row = first_row + ptx::scan_lanes(own_rows, plus) - own_rows;
    for (uint32_t i = begin; i < end; ++i) {
      earlier_[i] += row;
      row = earlier_[i] + later_[i];
      if (blockIdx.x == 0) offsets[window.first + i] = static_cast<int32_t>(row);
    }
    return __shfl_sync(ptx::kAllLanes, row, ptx::kWarpSize - 1);
  }

  // A thread for each choice. Warps draw their rows from earlier_ in turn, which keeps the order.
  __device__ void rank(const Dispatch& dispatch, Window window, uint32_t begin, uint32_t end) {
    const Choices& choices = dispatch.choices;
    for (uint32_t first = begin; first < end; first += blockDim.x) {
      const uint32_t choice = first + threadIdx.x;
      const uint32_t expert = choice < end ? choices.expert_of(choices.id(choice)) : kNoExpert;
      const uint32_t place = window.place_of(expert);
      const bool has_row = place < window.size;
      const uint32_t peers = __match_any_sync(ptx::kAllLanes, expert);
      const uint32_t peers_before = __popc(peers & ((1U << ptx::lane_index()) - 1));

      uint32_t row = 0;
      const uint32_t busy_warps = ceil_div(min(end - first, blockDim.x), ptx::kWarpSize);
      for (uint32_t warp = 0; warp < busy_warps; ++warp) {
        if (warp == threadIdx.x / ptx::kWarpSize && has_row && peers_before == 0) {
          row = earlier_[place];
          earlier_[place] = row + __popc(peers);
        }
        __syncthreads();
      }
      row = __shfl_sync(ptx::kAllLanes, row, __ffs(peers) - 1) + peers_before;

      if (has_row && dispatch.sources != nullptr) {
        dispatch.sources[row] = static_cast<int32_t>(choice / choices.by_top_k);
      }
      if (has_row || (choice < end && expert == kNoExpert)) {
        const int32_t result = has_row ? static_cast<int32_t>(row) : kNoRow;
        dispatch.rows[choice] = result;
        if (choice - begin < kHeldRows) rows_[choice - begin] = result;
      }
    }
  }

  // For each expert, its choices before the block's first, and from there on.
  uint32_t earlier_[kWindow];
  uint32_t later_[kWindow];
  int32_t rows_[kHeldRows];  // spares the block a trip to L2
};

}  // namespace mirgemm::gpu
