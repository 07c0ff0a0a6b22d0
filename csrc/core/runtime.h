// What a back end borrows from the framework for the length of one call.
#pragma once

#include <cstdint>
#include <span>

namespace mirgemm {

struct Bias;
struct DequantizeProblem;
struct Matrix;
struct Problem;
struct ScaleGrid;

class Runtime {
 public:
  Runtime() = default;
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  virtual ~Runtime() = default;

  // Uninitialised memory on the call's device, 64-byte aligned, for the work that this call
  // starts. Only the calling thread may ask for it.
  virtual void* scratch(int64_t bytes) = 0;

  // The cudaStream_t of a CUDA call.
  [[nodiscard]] virtual void* stream() const = 0;

  virtual void run(std::span<const DequantizeProblem> problems) = 0;

  // The framework's own products, for those that are handed over. Both write bfloat16. The second
  // takes bfloat16 too, and a y whose rows may lie apart.
  virtual void scaled_mm(const Problem& problem) = 0;
  virtual void linear(const Matrix& x, const Matrix& w, const Bias& bias, const Matrix& y) = 0;

  // Each of a column of `size` scales, times a single one.
  virtual void multiply_scales(const ScaleGrid& column, int64_t size, const ScaleGrid& single,
                               float* products) = 0;

  // Threads that parallel_for may use.
  [[nodiscard]] virtual int threads() const = 0;

  // Runs body(task) for every task in [0, tasks), and returns when all are done. Each thread takes
  // one run of consecutive tasks. The body must not throw.
  template <typename Body>
  void parallel_for(int64_t tasks, const Body& body) const {
    const Range range = [](int64_t begin, int64_t end, void* context) {
      for (int64_t task = begin; task < end; ++task) (*static_cast<const Body*>(context))(task);
    };
    run_ranges(tasks, range, const_cast<Body*>(&body));
  }

 protected:
  using Range = void (*)(int64_t begin, int64_t end, void* context);
  virtual void run_ranges(int64_t tasks, Range range, void* context) const = 0;
};

}  // namespace mirgemm
