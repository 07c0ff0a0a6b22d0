#include "ops/tiled_mm.h"

namespace mirgemm::ops {
namespace {

// Whether the device's tensor-core kernels can read an operand as it is. Hopper's also take
// columns, except in TF32.
bool suits_kernels(const Operand& operand, const Problem& problem, const DeviceInfo& device) {
  if (!device.is_cuda || operand.has_aligned_rows()) return true;
  return device.runs_sm90 && problem.precision != Precision::tf32 && operand.has_aligned_cols();
}

// Padding more than doubles shorter rows, and those leave tensor cores nothing to do.
bool can_pad_rows(const Tensor& tensor) {
  return 2 * shape_of(tensor).back() * bytes_of(dtype_of(tensor)) >= kVectorBytes;
}

Operand copied(Call& call, const Tensor& tensor) {
  const Tensor copy = call.dense_copy(tensor, can_pad_rows(tensor) ? kVectorBytes : 1);
  return view_as_matrices(copy).value_or(Operand{});
}

Operand lay_out(Call& call, const Tensor& tensor, const Problem& problem) {
  const std::optional<Operand> view = view_as_matrices(tensor);
  if (view && (suits_kernels(*view, problem, call.device()) || !can_pad_rows(tensor))) return *view;
  return copied(call, tensor);
}

// Matrices of a that share one b make a single product if their rows are evenly spaced. Short ones
// are copied to make them so, as each would otherwise fill a fraction of a tile, and read all of b.
void stack_rows(Call& call, const Tensor& a, Problem& problem) {
  constexpr int64_t kTallMatrix = 512;
  const int64_t rows = problem.batches * problem.m();
  if (problem.w.batch_stride != 0 || rows > INT32_MAX) return;

  const auto stacked = [&](const Operand& x) -> std::optional<Operand> {
    Matrix values = x.values;
    if (values.rows == 1) values.row_stride = x.batch_stride;
    if (values.rows * values.row_stride != x.batch_stride) return std::nullopt;
    values.rows = rows;
    return Operand{.values = values};
  };
  std::optional<Operand> x = stacked(problem.x);
  if (!x || (can_pad_rows(a) && !suits_kernels(*x, problem, call.device()))) {
    if (problem.m() >= kTallMatrix) return;
    x = stacked(copied(call, a));
  }
  problem.x = x.value_or(Operand{});
  problem.batches = 1;
}

}  // namespace

Problem prepare_product(Call& call, const TiledMmArguments& args) {
  const ShapeView a_shape = shape_of(args.a);
  Problem problem;
  problem.batches = row_count(a_shape.first(a_shape.size() - 1));
  if (dtype_of(args.a) == DType::f32) problem.precision = args.precision;
  problem.y.dtype = args.output_dtype();
  problem.x = lay_out(call, args.a, problem);
  problem.w = lay_out(call, args.b, problem);
  if (problem.batches > 1) stack_rows(call, args.a, problem);
  return problem;
}

void tiled_mm_op(Stack stack) {
  TiledMmArguments args(stack);
  args.check();

  Call call(args.a);
  const Tensor c = allocate(args.a, args.output_shape(), args.output_dtype());
  if (c.numel() > 0) {
    Problem problem = prepare_product(call, args);
    problem.y.data = c.mutable_data_ptr();
    call.run(problem, call.plan(problem));
  }
  stack.push(c);
}

}  // namespace mirgemm::ops
