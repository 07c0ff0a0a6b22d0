// Adds up the parts of stream-K tiles, always in the same order, and stores y.
//
// The workspace holds each part as its consumer threads held it: for each warpgroup, vectors of
// four accumulators. A block here takes one vector from each thread of half a warpgroup. Its first
// two warps add up the earlier parts, and the others pass them the sum of the later ones, through
// shared memory and behind one __syncthreads.
//
// Blocks start while the product still runs. They are small enough for two to fit beside it, and no
// more than four go to an SM that it left idle, which would then take longest.
#include "cuda/launch.h"
#include "epilogue/store.cuh"
#include "ptx/grid_dependency.cuh"
#include "ptx/warp.cuh"
#include "sm90/layout.h"
#include "sm90/reduce_parts.h"

namespace mirgemm::sm90 {
namespace {

constexpr int kVectorCols = 8;  // of the tile, that one vector of every thread covers
constexpr int kHalfThreads = kWarpgroupThreads / 2;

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

__device__ float4 plus(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

// All loads of a batch are in flight together, since latency is most of this kernel's time.
__device__ float4 add_up(const float4* first, uint32_t stride, uint32_t parts) {
  constexpr int kBatch = 8;
  float4 sum{};
#pragma unroll 1
  for (uint32_t done = 0; done < parts; done += kBatch) {
    float4 batch[kBatch]{};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (done + i < parts) batch[i] = __ldcg(first + (done + i) * stride);
    }
#pragma unroll
    for (const float4& part : batch) sum = plus(sum, part);
  }
  return sum;
}

__global__ void __maxnreg__(48) reduce_parts_kernel(const __grid_constant__ Reduction call) {
  __shared__ float4 later_sums[kHalfThreads];
  ptx::let_next_kernel_start();
  ptx::claim_all_barriers(call.m);
  const uint32_t meeting = blockIdx.x / 2 / call.thread_vectors;
  const uint32_t vector = blockIdx.x / 2 % call.thread_vectors;
  const uint32_t consumer = blockIdx.x % 2 * kHalfThreads + threadIdx.x % kHalfThreads;
  const TileIndex tile = call.tiles[call.whole_tiles + meeting / call.cluster_warpgroups];
  const uint32_t warpgroup = tile.m * call.cluster_warpgroups + meeting % call.cluster_warpgroups;
  const uint32_t warp = warpgroup * kWarpgroupWarps + consumer / ptx::kWarpSize;
  const uint32_t row = warp * kWarpRows + ptx::lane_index() / 4;
  const uint32_t col =
      (tile.n * call.thread_vectors + vector) * kVectorCols + ptx::lane_index() % 4 * 2;

  const bool takes_later = threadIdx.x >= kHalfThreads;
  const uint32_t first_part = takes_later ? call.parts / 2 : 0;
  const uint32_t end_part = takes_later ? call.parts : call.parts / 2;
  const uint32_t part_vectors = call.thread_vectors * kWarpgroupThreads;
  const uint32_t first =
      (meeting * call.parts + first_part) * part_vectors + vector * kWarpgroupThreads + consumer;
  const bool exists = row < call.m && col < call.n;
  ptx::wait_for_earlier_kernels_with(call, first, row, col);

  float4 sum = add_up(call.workspace + first, part_vectors, exists ? end_part - first_part : 0);
  if (takes_later) later_sums[threadIdx.x - kHalfThreads] = sum;
  __syncthreads();
  if (takes_later || !exists) return;
  sum = plus(sum, later_sums[threadIdx.x]);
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
  const int64_t blocks =
      2 * plan.stream_k.split_tiles * call.cluster_warpgroups * call.thread_vectors;
  gpu::launch(reduce_parts_kernel,
              {.blocks = blocks, .threads = kWarpgroupThreads, .starts_early = true}, runtime,
              call);
}

}  // namespace mirgemm::sm90
