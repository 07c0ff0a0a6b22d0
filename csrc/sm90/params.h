// The Hopper kernel's launch parameters.
#pragma once

#include <cuda.h>

#include "core/problem.h"
#include "core/runtime.h"
#include "cuda/scale_reader.h"
#include "plan/planner.h"

namespace mirgemm::sm90 {

// How a slab holds the scales of x: as TMA finds them in memory, and otherwise row-major.
enum class SlabOrder : uint8_t { row_major, step_major };

// Each exists only if the operand has such a tile.
struct OperandMaps {
  CUtensorMap whole;  // a whole tile, or the half of it that one block of a cluster loads
  CUtensorMap edge;   // the rows that are left for a last, partial tile
};

struct Params {
  OperandMaps x_maps;
  OperandMaps w_maps;
  CUtensorMap y_map;
  CUtensorMap x_scale_map;
  bool y_has_map;
  bool x_scale_has_map;
  SlabOrder x_slab_order;

  uint32_t m;
  uint32_t n;
  uint32_t k_steps;
  TileSchedule schedule;
  uint32_t cluster_blocks;

  gpu::Scales scales;
  Output y;
};

// Each scaling is a translation unit of its own.
template <Scaling kScaling>
void launch(const Params& params, const Plan& plan, const Runtime& runtime);

}  // namespace mirgemm::sm90
