// Copies that give an operand a layout which the fast kernels can read.
#pragma once

#include "core/device.h"
#include "core/operand.h"
#include "core/runtime.h"

namespace mirgemm::gpu {

// Copies column-major matrices into row-major ones, several times as fast as PyTorch does.
bool is_worth_transposing(const Matrix& matrix);
void transpose(const Operand& from, const Operand& to, int64_t batches, const DeviceInfo& device,
               Runtime& runtime);

// Copies a matrix whose rows are dense into aligned rows.
void align_rows(const Matrix& from, const Matrix& to, const DeviceInfo& device, Runtime& runtime);

}  // namespace mirgemm::gpu
