// The Hopper kernel's launch parameters.
#pragma once

#include <cuda.h>

#include "core/k_split.h"
#include "core/problem.h"
#include "core/runtime.h"
#include "cuda/scale_reader.h"
#include "plan/planner.h"

namespace mirgemm::sm90 {

// How a straight kernel's slab holds the scales of x: as TMA finds them in memory, and otherwise
// row-major. A swapped kernel's is step-major.
enum class SlabOrder : uint8_t { row_major, step_major };

// How one aligned word holds all the scales of a row in a K step, if it does.
enum class StepWord : uint8_t { none, one_f32, four_e8m0 };

// Each exists only if the operand has such a tile. A transposed operand has only `whole`, for a
// panel.
struct OperandMaps {
  CUtensorMap whole;  // a whole tile, or the half of it that one block of a pair loads
  CUtensorMap edge;   // the rows of a last, partial tile; for routed rows, half a tile
};

struct OperandForm {
  bool is_transposed;  // its columns are dense, not its rows
  bool is_batched;     // and not shared by all batches
};

struct Params {
  OperandMaps x_maps;
  OperandMaps w_maps;
  CUtensorMap y_map;
  CUtensorMap x_scale_map;
  OperandForm x_form;
  OperandForm w_form;
  bool y_has_map;
  bool x_scale_has_map;
  bool x_scale_has_vectors;  // as fine::VectorPlates needs them
  SlabOrder x_slab_order;
  StepWord w_step_word;

  uint32_t m;
  uint32_t n;
  uint32_t k;
  KSplit split;
  TileOrder<> tiles;
  Routing routing;
  uint32_t* tile_counter;   // see schedule_tiles; may be null
  uint32_t sharing_blocks;  // 2 in a pair, and else 1
  uint32_t prefetch_steps;  // of each block's first tile of w
  bool reads_w_once;        // so that it need not push x, the scales and y out of L2

  gpu::Scales scales;
  XSource x_source;
  Matrix w;
  Output y;

  [[nodiscard]] MIRGEMM_HD int64_t y_index(uint32_t batch, uint32_t row, uint32_t col) const {
    return (((int64_t{batch} * m) + row) * n) + col;
  }
};

// Each family and scaling is a translation unit of its own.
template <Family kFamily, Scaling kScaling>
struct Unit {
  static void launch(const Params& params, const Plan& plan, const Runtime& runtime);
  static int blocks_per_sm(int kernel_id);
};

}  // namespace mirgemm::sm90
