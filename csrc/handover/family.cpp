// PyTorch's FP8 product takes tensor and row scales. Any other goes to its bfloat16 product, which
// gets w dequantized a piece at a time. Both round operands or the bias to bfloat16, which only the
// error bound of a bfloat16 result has room for.
#include "handover/family.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "config/cost.h"
#include "core/widen.h"
#include "cuda/cost.h"
#include "cuda/family.h"

namespace mirgemm::handover {
namespace {

constexpr int64_t kPieceBytes = int64_t{64} << 20;

// cuBLAS reaches about this share of an H100's peak. The other two are not measured.
constexpr double kTensorCoreShare = 0.85;
constexpr double kLaunchCycles = 8000;
constexpr double kPassCycles = 3000;

// Pieces are about equal, and start where a block of w's scale and a tile of PyTorch's do.
int64_t piece_rows(const Problem& problem) {
  constexpr int64_t kTileRows = 128;
  const int64_t block_rows = problem.w.scale.block_rows;
  const int64_t unit = block_rows == kWhole ? kTileRows : std::lcm(block_rows, kTileRows);
  const int64_t pieces = 1 + (wide_bytes(problem.w.values) / (kPieceBytes + 1));
  return std::min(problem.n(), round_up(ceil_div(problem.n(), pieces), unit));
}

// Under a single scale an operand has only 8 mantissas, so rounding them is a bias, which does not
// average out. Two such biases would exceed the error bound. So w takes x's scale, and x stays
// exact.
void move_tensor_scale_to_w(Problem& problem, Runtime& runtime) {
  ScaleGrid& x = problem.x.scale;
  ScaleGrid& w = problem.w.scale;
  if (x.data == nullptr || x.block_rows != kWhole || problem.scales_vary_along_k()) return;
  const int64_t size = ceil_div(problem.n(), w.block_rows);
  auto* products = static_cast<float*>(runtime.scratch(size * bytes_of(DType::f32)));
  runtime.multiply_scales(w, size, x, products);
  w = {.data = products, .block_rows = w.block_rows, .row_stride = 1};
  x = {};
}

void multiply_in_pieces(Problem problem, Runtime& runtime) {
  move_tensor_scale_to_w(problem, runtime);
  Matrix x = problem.x.values;
  std::vector<DequantizeProblem> passes;  // x goes with the first piece
  if (is_fp8(x.dtype)) {
    x = result_of(passes.emplace_back(widening(problem.x, runtime.scratch(wide_bytes(x)))));
  }
  const int64_t rows = piece_rows(problem);
  void* memory = runtime.scratch(rows * problem.k() * bytes_of(DType::bf16));
  for (int64_t first = 0; first < problem.n(); first += rows) {
    const Problem piece =
        problem.with_w_rows(first, std::min(rows, problem.n() - first)).value_or(Problem{});
    Matrix y = problem.y_matrix();
    y.data = y.row_data(0) + (first * bytes_of(y.dtype));
    y.cols = piece.n();
    const Matrix w = result_of(passes.emplace_back(widening(piece.w, memory)));
    runtime.run(std::exchange(passes, {}));
    runtime.linear(x, w, piece.bias, y);
  }
}

// Some of PyTorch's kernels count elements in 32 bits.
bool is_huge(const Matrix& matrix) { return matrix.rows * matrix.row_stride > INT32_MAX; }

const char* scaled_mm_obstacle(const Problem& problem, const DeviceInfo& device) {
  if (device.is_cuda && device.capability < kFirstFp8Capability) return "needs FP8 tensor cores";
  for (const Operand& operand : {problem.x, problem.w}) {
    if (operand.values.dtype != DType::e4m3) return "takes only e4m3 operands";
    if (!operand.has_aligned_rows()) return "needs rows that are dense and aligned to 16 bytes";
    if (is_huge(operand.values) || is_huge(problem.y_matrix())) return "takes below 2^31 elements";
    const ScaleGrid& scale = operand.scale;
    if (scale.varies_along_k() || (scale.block_rows != 1 && scale.block_rows != kWhole)) {
      return "takes only tensor and row scales";
    }
  }
  const bool is_whole = problem.n() % kVectorBytes == 0 && problem.k() % kVectorBytes == 0;
  return is_whole ? nullptr : "needs N and K to be multiples of 16";
}

const char* linear_obstacle(const Problem& problem) {
  const Matrix& x = problem.x.values;
  if (is_float(x.dtype) && x.dtype != DType::bf16) return "takes no float x but a bfloat16 one";
  if (x.row_stride > INT32_MAX) return "takes only rows below 2^31 elements apart";
  constexpr int kVector = kVectorBytes / bytes_of(DType::bf16);
  const bool is_whole = problem.n() % kVector == 0 && problem.k() % kVector == 0;
  return is_whole ? nullptr : "is slow unless N and K are multiples of 8";
}

// Each value is read as FP8, and then written and read once more as bfloat16.
double dequantizing_cycles(const Problem& problem, const DeviceInfo& device) {
  const bool widens_x = is_fp8(problem.x.values.dtype);
  const double values = real((problem.total_n() + (widens_x ? problem.m() : 0)) * problem.k());
  const int64_t pieces = ceil_div(problem.n(), piece_rows(problem));
  return (4 * values / device.memory_bytes_per_cycle) + (kPassCycles * real((2 * pieces) - 1));
}

class HandoverBackend final : public Backend {
 public:
  [[nodiscard]] std::vector<Candidate> candidates(int kernel_id) const override {
    if (!kKernels.at(kernel_id).is_handed_over()) return {};
    return {{.backend = this, .kernel_id = kernel_id}};
  }

  [[nodiscard]] Resources resources(const Candidate& /*candidate*/) const override { return {}; }

  [[nodiscard]] const char* obstacle(const Candidate& candidate, const Problem& problem,
                                     const DeviceInfo& device) const override {
    if (!problem.has_fp8_weights()) return "takes only FP8 weights";
    if (problem.routing.exists()) return "takes no routed rows";
    if (problem.weights > 1 && !problem.is_fused()) return kOneWeight;
    if (problem.accum == Accum::invariant) return kNotInvariant;
    if (problem.k() == 0) return "K is 0";
    // With an FP8 result this plan is not for running, and the product is planned again.
    if (is_float(problem.y.dtype) && problem.y.dtype != DType::bf16) return "writes only bfloat16";
    return is_fp8_product(candidate) ? scaled_mm_obstacle(problem, device)
                                     : linear_obstacle(problem);
  }

  // Only tcgen05 reaches a datacentre Blackwell's FP8 tensor cores.
  [[nodiscard]] bool suits(const Candidate& candidate, const DeviceInfo& device) const override {
    if (is_fp8_product(candidate)) return device.capability / 10 == 10;
    return device.is_cuda && device.capability != 90;
  }

  [[nodiscard]] Plan lay_out(const Candidate& candidate, const Problem& problem,
                             const DeviceInfo& device) const override {
    if (!device.is_cuda) return {.candidate = candidate};
    const bool is_fp8 = is_fp8_product(candidate);
    const double flops_per_cycle =
        kTensorCoreShare * device.tensor_flops_per_cycle() * device.processors * (is_fp8 ? 2 : 1);
    // PyTorch picks tiles that fill the SMs, so the whole GPU counts as one.
    Plan plan = gpu::cover_with_tiles(candidate, problem);
    gpu::estimate(
        plan,
        {.launch_cycles = kLaunchCycles + (is_fp8 ? 0 : dequantizing_cycles(problem, device)),
         .step_cycles = flops_of(candidate.kernel().tile) / flops_per_cycle,
         .epilogue_cycles = kPassCycles,
         .wave_tiles = 1},
        problem, device);
    return plan;
  }

  void launch(const Problem& problem, const Plan& plan, Runtime& runtime) const override {
    if (is_fp8_product(plan.candidate)) {
      runtime.scaled_mm(problem);
    } else {
      multiply_in_pieces(problem, runtime);
    }
  }

 private:
  static bool is_fp8_product(const Candidate& candidate) {
    return candidate.kernel().family == Family::torch_scaled_mm;
  }
};

}  // namespace

const Backend& backend() {
  static const HandoverBackend instance;
  return instance;
}

}  // namespace mirgemm::handover
