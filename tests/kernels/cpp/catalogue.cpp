// A kernel that the planner never picks costs build time and tests, and serves nobody.
#include <array>
#include <cmath>
#include <random>

#include "config/name.h"
#include "expect.h"
#include "plan/planner.h"

using namespace mirgemm;
using enum DType;

namespace {

// Calls of the sizes that models have.
class Calls {
 public:
  Problem next() { return one_in(5) ? with_floats() : with_fp8_weights(); }

 private:
  bool one_in(uint32_t count) { return random_() % count == 0; }

  template <typename Value, size_t kCount>
  Value one_of(const std::array<Value, kCount>& values) {
    return values[random_() % kCount];
  }

  // Each doubling is as likely as any other.
  int64_t size(int64_t least, int64_t most) {
    const double share = static_cast<double>(random_()) / std::mt19937::max();
    return least * std::llround(std::pow(static_cast<double>(most / least), share));
  }

  static Operand dense(DType dtype, int64_t rows, int64_t cols) {
    return {.values = {.data = stand_in_address(0),
                       .dtype = dtype,
                       .rows = rows,
                       .cols = cols,
                       .row_stride = cols,
                       .col_stride = 1}};
  }

  Problem product(DType x, DType w) {
    const int64_t k = 2 * size(128, 16384);
    Problem problem;
    problem.x = dense(x, size(1, 16384), k);
    problem.w = dense(w, size(64, 131072), k);
    problem.y.dtype = is_fp8(x) ? bf16 : x;
    return problem;
  }

  Problem with_floats() {
    const DType dtype = one_of(std::array{bf16, f16, f32, f32});
    Problem problem = product(dtype, dtype);
    if (one_in(2)) problem.precision = Precision::tf32;
    return problem;
  }

  Problem with_fp8_weights() {
    const DType x = one_of(std::array{e4m3, e4m3, e4m3, bf16, bf16, f16, f16, e5m2, f32});
    Problem problem = product(x, one_in(6) ? e5m2 : e4m3);
    ScaleGrid scale{.data = stand_in_address(0), .block_rows = 1};
    if (!one_in(3)) scale.block_cols = one_of(std::array{128, 128, 128, 64, 32, 5});
    if (is_fp8(x)) problem.x.scale = scale;
    if (scale.varies_along_k()) scale.block_rows = one_of(std::array{128, 128, 32, 1});
    problem.w.scale = scale;

    if (one_in(3)) problem.accum = one_of(std::array{Accum::fast, Accum::fast, Accum::invariant});
    if (one_in(10)) problem.w.values = dense(e4m3, problem.k(), problem.n()).values.transposed();
    if (one_in(5)) problem.w.values.data = stand_in_address(1);
    if (x == e4m3 && one_in(3)) {
      problem.x_source.mode = scale.varies_along_k() ? ActQuant::group : ActQuant::token;
      problem.x_source.values = dense(one_in(2) ? bf16 : f16, problem.m(), problem.k()).values;
    }
    if (one_in(4)) {
      problem.routing.experts = size(2, 256);
      problem.w.batch_stride = problem.n() * problem.k();
    }
    if (one_in(4)) fuse(problem);
    return problem;
  }

  // An activation, perhaps with a gate. Grouped calls have that only in an expert block.
  void fuse(Problem& problem) {
    problem.fusion.activation = Activation::silu;
    if (problem.routing.exists()) {
      problem.routing.sources = static_cast<const int32_t*>(stand_in_address(0));
    } else if (one_in(2)) {
      return;
    }
    problem.fusion.is_gated = true;
    problem.siblings.front() = problem.weight(0);
    problem.weights = 2;
  }

  std::mt19937 random_;
};

}  // namespace

int main() {
  constexpr int kCalls = 200'000;
  std::array<bool, kKernels.size()> is_picked{};
  std::array others{kA100, kA100, kA100};
  others[1].capability = others[1].code_capability = 89;
  others[2].capability = others[2].code_capability = 100;
  Calls calls;
  for (int call = 0; call < kCalls; ++call) {
    const DeviceInfo& device = call % 10 == 0 ? others.at(call / 10 % others.size()) : kH100;
    const Problem problem = calls.next();
    const std::optional<Plan> plan = plan::find(problem, device, plan::Shortlist::all());
    EXPECT(plan || problem.weights > 1);
    if (plan) is_picked.at(plan->candidate.kernel_id) = true;
  }
  int unused = 0;
  for (int id = 0; id < std::ssize(kKernels); ++id) {
    if (is_picked.at(id) || kKernels.at(id).is_cpu()) continue;
    std::printf("never picked: %s\n", name_of(kKernels.at(id)).c_str());
    ++unused;
  }
  EXPECT(unused == 0);
}
