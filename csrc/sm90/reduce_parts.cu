// Adds up the parts of stream-K tiles in the order of K, and stores y.
//
// The workspace holds each part as its consumer threads held it: for each warpgroup, vectors of
// four accumulators. A block here stands for one such warpgroup, and takes one vector from each of
// its threads.
#include "cuda/launch.h"
#include "epilogue/store.cuh"
#include "ptx/grid_dependency.cuh"
#include "ptx/warp.cuh"
#include "sm90/layout.h"
#include "sm90/reduce_parts.h"

namespace mirgemm::sm90 {
namespace {

constexpr int kVectorCols = 8;  // of the tile, that one vector of every thread covers

struct Reduction {
  const float4* workspace;
  TileOrder<> tiles;
  uint32_t whole_tiles;
  uint32_t parts;
  uint32_t cluster_warpgroups;  // each has 64 rows of the cluster's tile
  uint32_t thread_vectors;
  uint32_t m;
  uint32_t n;
  Output y;
};

// All loads of a batch are in flight together, since latency is most of this kernel's time.
__device__ float4 add_up(const float4* first, uint32_t stride, uint32_t parts) {
  constexpr int kBatch = 18;
  float4 sum{};
#pragma unroll 1
  for (uint32_t done = 0; done < parts; done += kBatch) {
    float4 batch[kBatch]{};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (done + i < parts) batch[i] = __ldcg(first + (done + i) * stride);
    }
#pragma unroll
    for (const float4& part : batch) {
      sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
  }
  return sum;
}

__global__ void __launch_bounds__(kWarpgroupThreads)
    reduce_parts_kernel(const __grid_constant__ Reduction call) {
  ptx::let_next_kernel_start();
  const uint32_t meeting = blockIdx.x / call.thread_vectors;
  const uint32_t vector = blockIdx.x % call.thread_vectors;
  const TileIndex tile = call.tiles[call.whole_tiles + meeting / call.cluster_warpgroups];
  const uint32_t warpgroup = tile.m * call.cluster_warpgroups + meeting % call.cluster_warpgroups;
  const uint32_t warp = warpgroup * kWarpgroupWarps + threadIdx.x / ptx::kWarpSize;
  const uint32_t row = warp * kWarpRows + ptx::lane_index() / 4;
  const uint32_t col =
      (tile.n * call.thread_vectors + vector) * kVectorCols + ptx::lane_index() % 4 * 2;
  ptx::wait_for_earlier_kernels();
  if (row >= call.m || col >= call.n) return;

  const uint32_t part_vectors = call.thread_vectors * kWarpgroupThreads;
  const float4 sum = add_up(call.workspace + meeting * call.parts * part_vectors +
                                vector * kWarpgroupThreads + threadIdx.x,
                            part_vectors, call.parts);
  const auto store = [&](uint32_t at_row, float left, float right) {
    const int64_t index = (int64_t{tile.batch} * call.m + at_row) * call.n + col;
    if (at_row < call.m) epilogue::round_and_store(call.y, index, {left, right}, call.n - col);
  };
  store(row, sum.x, sum.y);
  store(row + kAtomRows, sum.z, sum.w);
}

}  // namespace

void reduce_parts(const Problem& problem, const Plan& plan, const SchedulerParams& scheduler,
                  const Runtime& runtime) {
  const Geometry& geometry = layout_of(plan.candidate).geometry;
  const Reduction call{.workspace = reinterpret_cast<const float4*>(scheduler.workspace),
                       .tiles = scheduler.tiles,
                       .whole_tiles = scheduler.work.whole_tiles(),
                       .parts = scheduler.work.parts(),
                       .cluster_warpgroups = static_cast<uint32_t>(plan.candidate.sharing_blocks *
                                                                   geometry.warpgroups()),
                       .thread_vectors = static_cast<uint32_t>(geometry.acc_cols / kVectorCols),
                       .m = static_cast<uint32_t>(problem.m()),
                       .n = static_cast<uint32_t>(problem.n()),
                       .y = problem.y};
  const int64_t blocks = plan.stream_k.split_tiles * call.cluster_warpgroups * call.thread_vectors;
  gpu::launch(reduce_parts_kernel,
              {.blocks = blocks, .threads = kWarpgroupThreads, .starts_early = true}, runtime,
              call);
}

}  // namespace mirgemm::sm90
