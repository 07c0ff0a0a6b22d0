// Only a strip of tiles shares scales here, so one launch can read x from memory once.
#include "ptx/cluster.cuh"
#include "ptx/fence.cuh"
#include "ptx/grid_dependency.cuh"
#include "ptx/mbarrier.cuh"
#include "quantize/dual_columns.h"
#include "quantize/dual_passes.cuh"

namespace mirgemm::gpu {
namespace {

// These are so already. Once the compiler knows, it leaves out a fifth of the instructions.
__device__ void spell_out(DualJob& job) {
  job.problem.granularity = Granularity::row;
  job.problem.given = nullptr;
  job.geometry.sides = {.as_is = false, .transposed = true};
  job.geometry.listed = nullptr;
  job.geometry.sources = nullptr;
}

// A block holds one tile in its registers, and the one below it in shared memory.
constexpr int kHeldTiles = 2;

struct Holding {
  DualJob job;
  DualOrder blocks;
};

// For a strip that one cluster can hold (sm_90), of a 16-bit x with aligned rows. Each block leaves
// its columns' amaxes in its shared memory, for all to read behind a cluster barrier.
template <DType kX>
__global__ void __launch_bounds__(kDualThreads, kBf16DualBlocks)
    quantize_held_strips_kernel([[maybe_unused]] Holding holding) {
#if __CUDA_ARCH__ == 900
  namespace cp = cuda::ptx;
  extern __shared__ __align__(kVectorBytes) uint8_t shared_bytes[];
  __shared__ DualTile tile;
  __shared__ float amaxes[kDualSide];
  auto& lower = *reinterpret_cast<StagedTile<kX>*>(shared_bytes);
  DualJob& job = holding.job;
  spell_out(job);
  ptx::let_next_kernel_start();
  const TileIndex own = holding.blocks[blockIdx.x];
  const auto place = [&](uint32_t i) {
    return DualPlace(job.problem, job.geometry, {own.m * kHeldTiles + i, own.n, own.batch});
  };
  ptx::wait_for_earlier_kernels();
  place(1).stage(lower, job.problem.x.values_of(own.batch));
  ptx::cp_async_commit();
  DualFragment<kX> fragment;
  place(0).load(fragment);
  ptx::cp_async_wait<0>();

  DualFragment<kX> largest{};
#pragma unroll
  for (int i = 0; i < kPacketSize; ++i) {
    largest[0].grow_to(fragment[i].infinities_to_nan());
    largest[0].grow_to(lower[i][threadIdx.x].infinities_to_nan());
  }
  keep_packed(fragment);
  float amax = tile.line_amax(largest, job.geometry.sides);
  if (DualTile::has_column()) amaxes[DualTile::line()] = amax;
  cp::barrier_cluster_arrive();
  cp::barrier_cluster_wait();
  if (DualTile::has_column()) {
    const uint32_t last = holding.blocks.run() - 1;
#pragma unroll
    for (uint32_t rank = 0; rank < kLargestCluster; ++rank) {
      amax = fmaxf(amax, ptx::read_from_peer(min(rank, last), &amaxes[DualTile::line()]));
    }
  }
  const float scale = ScaleRule{}.scale(amax);
  const int64_t cell = place(0).scale_index();
  if (own.m == 0 && cell >= 0) place(0).scales()[cell] = scale;
  tile.set_line_scale(scale);
  cp::barrier_cluster_arrive(cp::sem_relaxed);

#pragma unroll
  for (int held = 0; held < kHeldTiles; ++held) {
#pragma unroll
    for (int i = 0; i < kPacketSize; ++i) {
      fragment[i] = (held == 0 ? fragment[i] : lower[i][threadIdx.x]).infinities_to_nan();
    }
    CodeFragment unwanted;
    CodeFragment columns;
    tile.encode(fragment, job.geometry.sides, unwanted, columns);
    if (held > 0) __syncthreads();
    tile.turn(columns);
    DualTile::store(columns, place(held).transposed());
  }
  cp::barrier_cluster_wait();  // a block must outlive its peers' reads
#endif
}

// Tiles go down one strip of columns after another, and blocks draw their numbers from a counter.
struct Strips {
  __device__ uint32_t* arrivals_of(uint32_t tile) const { return arrivals + tiles.run_of(tile); }

  DualOrder tiles;
  uint32_t lag;        // in tiles, and no less than a strip
  uint32_t* drawn;     // the counter
  uint32_t* arrivals;  // for each strip, the tiles whose amax has been found
};

// For a strip of any height. A block finds the amax of its tile, and then encodes an earlier one,
// which is still in L2.
//
// It waits only for the first half of blocks that drew before it, and those halves never wait.
template <DType kX>
__global__ void __launch_bounds__(kDualThreads, kDualBlocksOf<kX>)
    quantize_strips_kernel(DualJob job, const Strips strips) {
  __shared__ DualTile tile;
  __shared__ uint32_t drawn;
  spell_out(job);
  ptx::let_next_kernel_start();
  ptx::wait_for_earlier_kernels();
  if (threadIdx.x == 0) drawn = atomicAdd(strips.drawn, 1);
  __syncthreads();
  DualFragment<kX> fragment;
  if (const uint32_t own = drawn; own < strips.tiles.size()) {
    const DualPlace place(job.problem, job.geometry, strips.tiles[own]);
    place.load(fragment);
    run_pass<DualPass::find_amax>(job, place, tile, fragment);
    __syncthreads();
    // Not in the warp that waits below, as each takes a round trip.
    if (threadIdx.x == ptx::kWarpSize) ptx::increment_release(strips.arrivals_of(own));
  }
  if (const uint32_t earlier = drawn - strips.lag; earlier < strips.tiles.size()) {
    const DualPlace place(job.problem, job.geometry, strips.tiles[earlier]);
    place.load</*kLastUse=*/true>(fragment);  // which leaves L2 to the tiles that are still wanted
    while (threadIdx.x == 0 &&
           ptx::load_acquire(strips.arrivals_of(earlier)) < strips.tiles.run()) {
    }
    __syncthreads();
    run_pass<DualPass::encode>(job, place, tile, fragment);
  }
}

DualOrder strips_of(const DualQuantizeProblem& problem, int tile_rows) {
  return {TileSchedule::cover(problem.rows, problem.cols(), tile_rows, kDualSide, problem.matrices),
          DualOrder::Way::down_strips};
}

template <DType kX>
void run_in_strips(const DualQuantizeProblem& problem, const DeviceInfo& device, Runtime& runtime) {
  DualJob job(problem);
  if constexpr (kX != DType::f32) {
    const DualOrder blocks = strips_of(problem, kHeldTiles * kDualSide);
    if (job.geometry.has_vectors && blocks.run() <= kLargestCluster &&
        device.resident_clusters.at(blocks.run()) > 0) {
      const LaunchShape shape{.blocks = blocks.size(),
                              .threads = kDualThreads,
                              .shared_bytes = sizeof(StagedTile<kX>),
                              .cluster_blocks = static_cast<int>(blocks.run()),
                              .starts_early = true};
      return launch_large<quantize_held_strips_kernel<kX>>(shape, runtime, Holding{job, blocks});
    }
  }
  const DualOrder tiles = strips_of(problem, kDualSide);
  // Far enough that blocks seldom wait, and no further, to leave room in L2.
  const uint32_t lag = tiles.run() + (device.processors * 7 / 2 / bytes_of(kX));
  const int64_t columns = problem.matrices * problem.cols();
  job.col_amax_bits = zeroed_words(columns + 1 + (tiles.size() / tiles.run()), runtime);
  const Strips strips{.tiles = tiles,
                      .lag = std::min(lag, tiles.size()),
                      .drawn = job.col_amax_bits + columns,
                      .arrivals = job.col_amax_bits + columns + 1};
  const LaunchShape shape{.blocks = tiles.size() + strips.lag,
                          .threads = kDualThreads,
                          .starts_early = device.runs_sm90};
  launch(quantize_strips_kernel<kX>, shape, runtime, job, strips);
}

}  // namespace

void quantize_columns(const DualQuantizeProblem& problem, const DeviceInfo& device,
                      Runtime& runtime) {
  switch (problem.x.values.dtype) {
    case DType::bf16: return run_in_strips<DType::bf16>(problem, device, runtime);
    case DType::f16: return run_in_strips<DType::f16>(problem, device, runtime);
    default: return run_in_strips<DType::f32>(problem, device, runtime);
  }
}

}  // namespace mirgemm::gpu
