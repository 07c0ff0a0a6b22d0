// The scale warps. They read scales and bias in whatever dtype and layout the caller has, well
// ahead of use, and leave plain floats in shared memory. Cells are fetched in batches before any is
// decoded, so that their latencies overlap.
#pragma once

#include "ptx/tma.cuh"
#include "sm90/fine/cell_loader.cuh"
#include "sm90/tile_walk.cuh"

namespace mirgemm::sm90 {

// Every instruction here takes an issue slot from the consumers, so TMA brings the bulk of a slab,
// the scales of x, wherever their layout allows.
__device__ inline void copy_x_scales(const Params& params, uint32_t row, uint32_t first_step,
                                     float* cells, uint32_t bytes, uint64_t* full) {
  namespace cp = cuda::ptx;
  const bool by_rows = params.x_slab_order == SlabOrder::row_major;
  const ptx::Corner corner(by_rows ? first_step : row, by_rows ? row : first_step, 0);
  ptx::mbarrier_expect_bytes(full, bytes);
  cp::cp_async_bulk_tensor(cp::space_cluster, cp::space_global, cells, &params.x_scale_map,
                           corner.coordinates, full);
}

// Neighbouring threads take neighbouring K steps, then neighbouring rows or segments.
template <typename C>
inline constexpr int kRowsAtOnce = C::kScaleThreads / kScaleTileSteps;

template <typename C>
__device__ inline void gather_x_scales(const gpu::ScaleReader& scales, uint32_t first_row,
                                       uint32_t k, uint32_t thread, float* slab) {
  constexpr int kPasses = ceil_div(C::kTileM, kRowsAtOnce<C>);
  constexpr int kBatch = kPasses < 6 ? kPasses : 6;  // as many loads in flight as registers allow
  const uint32_t step = thread % kScaleTileSteps;
#pragma unroll 1
  for (uint32_t top = thread / kScaleTileSteps; top < C::kTileM; top += kBatch * kRowsAtOnce<C>) {
    float values[kBatch];
    scales.decode(scales.fetch<kBatch>(/*expert=*/0, first_row + top, k, kRowsAtOnce<C>), values);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint32_t row = top + i * kRowsAtOnce<C>;
      const uint32_t cell = C::kSwapAB ? step * C::kTileM + row : row * kScaleTileSteps + step;
      if (row < C::kTileM) slab[cell] = values[i];
    }
  }
}

template <typename C>
__device__ inline void load_slab(const Params& params, WorkTile origin, uint32_t first_step,
                                 uint32_t thread, SharedMemory<C>& shared,
                                 const PipelineState<kScaleStages>& ring) {
  static_assert(C::kSegments <= kRowsAtOnce<C>);
  const gpu::Scales& scales = params.scales;
  const uint32_t step = thread % kScaleTileSteps;
  const uint32_t segment = thread / kScaleTileSteps;
  const uint32_t k = min(first_step + step, params.split.steps() - 1) * C::kTileK;

  gpu::RawScales<1> w_cell;
  if (segment < C::kSegments) {
    w_cell = scales.w_loop.fetch(origin.expert, origin.col + segment * C::kSegmentRows, k);
  }
  if (C::kOffsets > 1 && thread == 0) {
    shared.slabs.phases[ring.slot()] = origin.col % C::kSegmentRows * C::kOffsets / C::kSegmentRows;
  }
  if constexpr (C::kSlabCells > 0) {
    float* x_slab = shared.slabs.x + ring.slot() * C::kSlabCells;
    if (C::kSwapAB || !params.x_scale_has_map) {
      gather_x_scales<C>(scales.x_loop, origin.row, k, thread, x_slab);
    } else if (thread == C::kScaleThreads - 1) {
      copy_x_scales(params, origin.row, first_step, x_slab, C::kSlabCells * sizeof(float),
                    ring.full());
    }
  }
  if (segment < C::kSegments) {
    shared.slabs.w[ring.slot() * kScaleTileSteps + step][segment] = scales.w_loop.decode(w_cell);
  }
}

template <typename C>
__device__ inline void load_epilogue_data(const gpu::Scales& scales, WorkTile origin,
                                          uint32_t thread, EpilogueData<C>& data) {
  constexpr int kRowPasses = ceil_div(C::kTileM, C::kScaleThreads);
  constexpr int kColPasses = ceil_div(C::kTileN, C::kScaleThreads);
  const auto x =
      scales.x_epilogue.fetch<kRowPasses>(origin.expert, origin.row + thread, 0, C::kScaleThreads);
  const auto w =
      scales.w_epilogue.fetch<kColPasses>(origin.expert, origin.col + thread, 0, C::kScaleThreads);
  const auto bias =
      scales.bias.fetch<kColPasses>(origin.expert, origin.col + thread, 0, C::kScaleThreads);

  const auto write = [&]<int kPasses, int kSize>(float (&out)[kSize],
                                                 const gpu::ScaleReader& reader,
                                                 const gpu::RawScales<kPasses>& cells) {
    float values[kPasses];
    reader.decode(cells, values);
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      if (thread + i * C::kScaleThreads < kSize) out[thread + i * C::kScaleThreads] = values[i];
    }
  };
  write(data.x_scales, scales.x_epilogue, x);
  write(data.w_scales, scales.w_epilogue, w);
  write(data.bias, scales.bias, bias);
}

template <typename C>
__device__ inline void load_scales(const Params& params, SharedMemory<C>& shared, uint32_t thread) {
  PipelineState slabs(shared.slab_ring);
  PipelineState epilogue(shared.epilogue_ring);
  [[maybe_unused]] const StepRange steps = own_steps<C>(params);
  for (TileScheduler<C> walk(params, shared); !walk.done(); walk.next()) {
    const WorkTile origin = walk.origin();
    if constexpr (C::kScalesInLoop) {
#pragma unroll 1
      for (uint32_t step = 0; step < steps.count; step += C::kScaleTileSteps) {
        if constexpr (C::kIsFine) {
          const uint32_t warp = ptx::uniform(thread / ptx::kWarpSize);
          fine::load_slab(params, origin, steps.first + step, warp, shared, slabs);
        } else {
          slabs.producer_acquire();
          load_slab(params, origin, steps.first + step, thread, shared, slabs);
        }
        slabs.producer_commit();
      }
    }
    epilogue.producer_acquire();
    EpilogueData<C>& data = shared.epilogues[epilogue.slot()];
    if constexpr (C::kHasScales) load_epilogue_data(params.scales, origin, thread, data);
    if (thread == 0) data.origin = origin;
    epilogue.producer_commit();
  }
}

}  // namespace mirgemm::sm90
