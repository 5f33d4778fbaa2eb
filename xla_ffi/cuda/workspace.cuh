// The scratch memory of a scheduled operation.
#pragma once

#include <cstddef>

#include "xla_ffi/cuda/failure.cuh"
#include "xla_ffi/cuda/schedule.cuh"

namespace jaxops::cuda {

// Each slice of the batch reuses the batched arrays.
struct Workspace {
  Workspace(const Plan& plan, Arena& arena);

  // Returns `operand` in the layout that GatheredMatrix requires: a padded copy if
  // Plan::PadsOperand.
  BatchedBuffer PrepareOperand(const BatchedBuffer& operand, const ScheduledContext& context) const;

  FailureFlag flag;
  BatchedPointer<std::byte> partials;     // Of the segments of long rows.
  BatchedPointer<std::byte> dot_carries;  // Each entry's dot product over the tiles so far.
  BatchedPointer<std::byte> row_totals;   // Of a softmax's long rows, or attention's weights.
  std::byte* padded_operand;
};

}  // namespace jaxops::cuda
