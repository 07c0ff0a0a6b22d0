// Copies matrices whose columns are dense into rows. A block turns one square through shared
// memory, so that a warp reads neighbours and writes neighbours.
#include "core/tile_schedule.h"
#include "cuda/copy.h"
#include "cuda/launch.h"
#include "ptx/grid_dependency.cuh"

namespace mirgemm::gpu {
namespace {

constexpr int kSide = 64;
constexpr int kTransposeThreads = 256;
constexpr int kLinesAtOnce = kTransposeThreads / kSide;

template <typename Element>
__global__ void __launch_bounds__(kTransposeThreads)
    transpose_kernel(const Operand from, const Operand to, const TileOrder<> tiles) {
  __shared__ Element square[kSide][kSide + 4 / sizeof(Element)];  // padded by one bank
  ptx::let_next_kernel_start();
  const TileIndex tile = tiles[blockIdx.x];
  const Matrix source = from.values_of(tile.batch);
  const Matrix target = to.values_of(tile.batch);
  const int64_t top = tile.m * kSide;
  const int64_t left = tile.n * kSide;
  const int rows = min(source.rows - top, int64_t{kSide});
  const int cols = min(source.cols - left, int64_t{kSide});
  const int across = threadIdx.x % kSide;
  const int first_line = threadIdx.x / kSide;
  ptx::wait_for_earlier_kernels();

  const auto* in =
      static_cast<const Element*>(source.data) + left * source.col_stride + top + across;
  Element values[kSide / kLinesAtOnce]{};
#pragma unroll
  for (int i = 0; i < kSide; i += kLinesAtOnce) {
    const int col = first_line + i;
    if (across < rows && col < cols) values[i / kLinesAtOnce] = in[col * source.col_stride];
  }
#pragma unroll
  for (int i = 0; i < kSide; i += kLinesAtOnce)
    square[first_line + i][across] = values[i / kLinesAtOnce];
  __syncthreads();

  auto* out = static_cast<Element*>(const_cast<void*>(target.data)) + top * target.row_stride +
              left + across;
#pragma unroll
  for (int i = 0; i < kSide; i += kLinesAtOnce) {
    const int row = first_line + i;
    if (row < rows && across < cols) out[row * target.row_stride] = square[across][row];
  }
}

}  // namespace

bool is_worth_transposing(const Matrix& matrix) {
  return matrix.row_stride == 1 && std::min(matrix.rows, matrix.cols) >= kSide / 2;
}

void transpose(const Operand& from, const Operand& to, int64_t batches, const DeviceInfo& device,
               Runtime& runtime) {
  const Matrix& matrix = from.values;
  const auto schedule = TileSchedule::cover(matrix.rows, matrix.cols, kSide, kSide, batches);
  const TileOrder tiles(schedule);
  const LaunchShape shape{
      .blocks = tiles.size(), .threads = kTransposeThreads, .starts_early = device.runs_sm90};
  switch (bytes_of(matrix.dtype)) {
    case 1: return launch(transpose_kernel<uint8_t>, shape, runtime, from, to, tiles);
    case 2: return launch(transpose_kernel<uint16_t>, shape, runtime, from, to, tiles);
    default: return launch(transpose_kernel<uint32_t>, shape, runtime, from, to, tiles);
  }
}

}  // namespace mirgemm::gpu
