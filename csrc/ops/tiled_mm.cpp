#include "ops/tiled_mm.h"

#include <torch/csrc/stable/ops.h>

namespace mirgemm::ops {
namespace {

using explain::Copy;

// Only a GPU gains by it. Padding more than doubles shorter rows, and those leave tensor cores
// nothing to do.
bool pads_rows(const TiledMmArguments& args, const DeviceInfo& device) {
  return device.is_cuda && 2 * shape_of(args.a).back() * bytes_of(dtype_of(args.a)) >= kVectorBytes;
}

// Tensor-core kernels read aligned rows. Hopper's also take columns, except in TF32.
Copy copy_to_read(const std::optional<Operand>& view, const TiledMmArguments& args,
                  const DeviceInfo& device) {
  if (!view) return Copy::uneven_matrices;
  if (view->has_aligned_rows() || !pads_rows(args, device)) return Copy::none;
  if (!view->has_aligned_cols()) return Copy::unaligned;
  return device.runs_sm90 && args.precision != Precision::tf32 ? Copy::none : Copy::columns;
}

// Whether an operand is one matrix, however often it is repeated.
bool is_shared(const Tensor& tensor) { return merged_stride(tensor, tensor.dim() - 2) == 0; }

bool could_be_one_product(const TiledMmArguments& args) {
  return args.batches() > 1 && is_shared(args.b) && row_count(shape_of(args.a)) <= INT32_MAX;
}

// The rows of all matrices as one, if they are evenly spaced and kernels can read them so.
std::optional<Operand> stacked(const Operand& a, const TiledMmArguments& args,
                               const DeviceInfo& device) {
  Operand stack{.values = a.values};
  stack.values.rows *= args.batches();
  if (a.values.rows == 1) stack.values.row_stride = a.batch_stride;
  if (a.values.rows * stack.values.row_stride != a.batch_stride) return std::nullopt;
  if (copy_to_read(stack, args, device) != Copy::none) return std::nullopt;
  return stack;
}

Tensor first_matrix(Tensor tensor) {
  while (tensor.dim() > 2) tensor = torch::stable::select(tensor, 0, 0);
  return tensor;
}

}  // namespace

explain::Copies needed_copies(const TiledMmArguments& args, const DeviceInfo& device) {
  constexpr int64_t kTallMatrix = 512;
  const std::optional<Operand> a = view_as_matrices(args.a);
  explain::Copies copies{.x = copy_to_read(a, args, device),
                         .w = copy_to_read(view_as_matrices(args.b), args, device)};
  // Apart, short matrices would each fill a fraction of a tile, and read all of b.
  if (a && copies.x == Copy::none && a->values.rows < kTallMatrix && could_be_one_product(args) &&
      !stacked(*a, args, device)) {
    copies.x = Copy::uneven_rows;
  }
  return copies;
}

Problem prepare_product(Call& call, const TiledMmArguments& args) {
  const DeviceInfo& device = call.device();
  const explain::Copies copies = needed_copies(args, device);
  const int row_bytes = pads_rows(args, device) ? kVectorBytes : 1;
  const auto laid_out = [&](Tensor tensor, Copy copy) {
    if (copy != Copy::none) {
      const bool copies_one = is_shared(tensor) && copy != Copy::uneven_rows;
      tensor = call.dense_copy(copies_one ? first_matrix(tensor) : tensor, row_bytes);
    }
    return view_as_matrices(tensor).value_or(Operand{});
  };

  Problem problem;
  problem.x = laid_out(args.a, copies.x);
  problem.w = laid_out(args.b, copies.w);
  problem.y.dtype = args.output_dtype();
  problem.precision = args.precision;
  problem.batches = args.batches();
  if (!could_be_one_product(args)) return problem;
  if (const std::optional<Operand> stack = stacked(problem.x, args, device)) {
    problem.x = *stack;
    problem.batches = 1;
  }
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
