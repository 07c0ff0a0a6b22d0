// The CUDA back ends, behind a header that needs no CUDA toolkit.
#pragma once

#include "core/device.h"
#include "core/problem.h"
#include "core/quantization.h"
#include "core/runtime.h"
#include "plan/planner.h"

namespace mirgemm::gpu {

// Binds the device's primary context to this thread, and describes the device. Throws if the
// build holds no code that it can run.
const DeviceInfo& activate(int device_index);

// As TORCH_CUDA_ARCH_LIST spells them.
const char* built_architectures();

// The CUDA version that the library was built with, as CUDART_VERSION.
int toolkit_version();

// The CUDA runtime's count of a kernel's blocks on one SM of the active device.
int blocks_per_sm(int kernel_id);

void multiply(const Problem& problem, const Plan& plan, Runtime& runtime);
void quantize(const QuantizeProblem& problem, const DeviceInfo& device, Runtime& runtime);
void dequantize(const DequantizeProblem& problem, const DeviceInfo& device, Runtime& runtime);

// Copies matrices whose columns are dense into ones whose rows are, several times as fast as
// PyTorch does.
bool is_worth_transposing(const Matrix& matrix);
void transpose(const Operand& from, const Operand& to, int64_t batches, const DeviceInfo& device,
               Runtime& runtime);

// The same for a matrix whose rows are dense, into aligned rows.
void align_rows(const Matrix& from, const Matrix& to, const DeviceInfo& device, Runtime& runtime);

}  // namespace mirgemm::gpu
