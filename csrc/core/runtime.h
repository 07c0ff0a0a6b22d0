// What a back end borrows from the framework for the length of one call.
#pragma once

#include <cstdint>

namespace mirgemm {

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
