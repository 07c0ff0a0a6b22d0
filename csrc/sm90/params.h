// A Hopper kernel's launch parameters, by the part that reads them.
#pragma once

#include <cuda.h>

#include <array>

#include "core/k_split.h"
#include "core/problem.h"
#include "core/stream_k.h"
#include "core/tile_schedule.h"
#include "cuda/counter.h"
#include "cuda/scale_reader.h"

namespace mirgemm::sm90 {

// Each exists only if the operand has such a tile. A transposed operand has only `whole`, for a
// panel.
struct OperandMaps {
  CUtensorMap whole;  // a tile that a block loads for itself
  CUtensorMap half;   // the half of a tile that one block of a pair loads for both
  CUtensorMap edge;   // the rows of a last, partial tile; for routed rows, half of one
};

// These stand apart from the parts' other parameters, which then fill few lines of the constant
// cache. A short kernel notices each line that it has to wait for.
struct TensorMaps {
  OperandMaps x;
  CUtensorMap x_scales;
  std::array<OperandMaps, kMostWeights> w;
  std::array<CUtensorMap, kMostWeights> y;
};

// What the first load needs comes first here, and in Params.
struct SchedulerParams {
  KSplit split;
  TileOrder<> tiles;
  Fold fold;
  // The columns of tiles run through all weights. These are where each sibling's begin.
  std::array<uint32_t, kMostWeights - 1> first_columns;
  StreamKOrder work;
  gpu::Counter* tile_counter = nullptr;  // null if blocks take their tiles in a fixed order
  Routing routing;
  // For stream-K: a counter, and accumulators for each part, for each warpgroup of each split tile.
  gpu::Counter* part_counters = nullptr;  // null if a second kernel adds up the parts
  float* workspace = nullptr;
};

struct OperandForm {
  bool is_transposed;  // it is column-major
  bool is_batched;     // and not shared by all batches
};

// The first K steps of a block's first tile of w. The blocks that have the same weights take turns.
struct Prefetch {
  uint32_t steps;
  uint32_t turns;
  uint32_t turn_shift;  // from a block's row of tiles to its turn
};

struct ProducerParams {
  OperandForm x_form;
  OperandForm w_form;
  bool reads_w_once;  // so that it need not push x, the scales and y out of L2
  Prefetch prefetch;
  std::array<uint32_t, kMostWeights> w_rows;
};

// For the operands that threads read, and not TMA.
struct SourceParams {
  XSource x;
  Matrix w;
  const uint8_t* gathered_x;
  uint32_t gathered_pitch;
};

// How a tile of block scales holds those of x: step-major if they are plain and lie so in memory,
// and otherwise row-major. With swap-AB it is always step-major.
enum class ScaleOrder : uint8_t { row_major, step_major };

// How one aligned word holds all the scales of a row in a K step, if it does.
enum class StepWord : uint8_t { none, one_f32, four_e8m0 };

struct ScaleParams {
  bool x_has_map;
  bool x_is_plain;     // there is a float32 for each row and K step, at any strides
  bool w_is_plain;     // every weight has a float32 for each K step, by which to multiply
  bool x_has_vectors;  // each aligned vector holds the float32 scales of four chunks
  ScaleOrder x_order;
  StepWord w_step_word;
};

// Each flag is set if it holds for any of the weights.
struct EpilogueParams {
  DType y_type;
  bool has_scales = false;
  bool has_column_scales = false;
  bool has_bias = false;
};

// An operand's scale is in one of these, and the other stands for 1.
struct OperandScales {
  explicit OperandScales(const Operand& operand)
      : loop(operand.scale.loop_part(), operand.values.rows),
        epilogue(operand.scale.epilogue_part(), operand.values.rows) {}

  gpu::ScaleReader loop;
  gpu::ScaleReader epilogue;
};

// One weight's y.
struct Result {
  uint32_t n;
  bool has_map;
  void* data;
};

struct WeightParams {
  Result y;
  OperandScales scales;
  gpu::ScaleReader bias;
};

inline constexpr int kLineBytes = 128;

// Cache lines in memory.
struct Lines {
  const uint8_t* first;
  uint32_t count;
};

struct Params {
  TensorMaps maps;
  uint32_t m;
  uint32_t k;
  uint32_t results;         // the number of weights that have a y
  uint32_t sharing_blocks;  // 2 in a pair, and else 1
  uint32_t cluster_blocks;
  ProducerParams producer;
  ScaleParams mainloop;
  EpilogueParams epilogue;
  SchedulerParams scheduler;
  OperandScales x_scales;
  std::array<WeightParams, kMostWeights> weights;  // those that the call lacks repeat its first
  SourceParams sources;
  Fusion fusion;
  std::array<Lines, kMostWeights> w_scale_lines;  // that hold all block scales, if they are few

  // For the parts that take only one weight.
  [[nodiscard]] MIRGEMM_HD uint32_t n() const { return weights[0].y.n; }

  [[nodiscard]] MIRGEMM_HD uint32_t k_steps() const { return scheduler.split.steps(); }

  [[nodiscard]] MIRGEMM_HD int64_t y_index(const Result& y, uint32_t batch, uint32_t row,
                                           uint32_t col) const {
    return (((int64_t{batch} * m) + row) * y.n) + col;
  }
};

}  // namespace mirgemm::sm90
