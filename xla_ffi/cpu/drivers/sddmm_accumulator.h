// Accumulates SDDMM dot products over strips, and stores each in its slot.
#pragma once

#include "xla_ffi/common/problem.h"
#include "xla_ffi/cpu/drivers/staging.h"
#include "xla_ffi/cpu/plan/partition.h"
#include "xla_ffi/cpu/runtime/isa.h"
#include "xla_ffi/cpu/runtime/memory.h"

namespace jaxops::cpu {

// The block's rows of the left operand, from `first_column` on.
template <class Index>
ConstRows GetLeftStrip(const SddmmProblem<Index>& problem, const Block& block,
                       int64_t first_column) {
  const int64_t bytes = GetByteWidth(problem.dtype);
  return {problem.u + (block.first_row * problem.width + first_column) * bytes,
          problem.width * bytes};
}

template <class Index>
class SddmmAccumulator {
 public:
  // With several panels, other blocks run between the strips of a block, so the sums of all entries
  // are kept.
  SddmmAccumulator(const SddmmProblem<Index>& problem, int64_t panel_count)
      : problem_(problem),
        needs_rounding_(problem.out_dtype != GetAccumulationDType(problem.dtype)),
        sum_bytes_(GetByteWidth(GetAccumulationDType(problem.dtype))) {
    if (!problem.csr_index.value_indices && !needs_rounding_) {
      all_sums_ = problem.out;
    } else if (panel_count > 1) {
      scratch_ = Scratch(problem.csr_index.nnz() * sum_bytes_);
      all_sums_ = scratch_.get();
    }
  }

  // Calls compute_dots(left, sums) for a block's next strip, the columns [first, first + width).
  // Returns false on an invalid value index.
  template <class ComputeDots>
  bool AddStrip(const Block& block, int64_t first, int64_t width,
                const ComputeDots& compute_dots) const {
    Buffers& buffers = GetThreadLocalBuffer<Buffers>();
    std::byte* const sums = all_sums_ ? all_sums_ + block.first_entry * sum_bytes_ : buffers.sums;
    compute_dots(GetLeftStrip(problem_, block, first), first == 0 ? sums : buffers.strip_sums);
    if (first > 0) GetKernels(problem_.dtype).add(buffers.strip_sums, sums, block.entry_count);
    return first + width < problem_.width || StoreResults(block, sums, buffers.strip_sums);
  }

 private:
  struct Buffers {
    alignas(kCacheLineBytes) std::byte sums[kMaxBlockEntries * kMaxElementBytes];
    alignas(kCacheLineBytes) std::byte strip_sums[kMaxBlockEntries * kMaxElementBytes];
  };

  // Rounds a block's sums, and stores each in its slot.
  bool StoreResults(const Block& block, std::byte* sums, std::byte* scratch) const {
    const CompressedIndex<Index>& index = problem_.csr_index;
    const DType dtype = problem_.out_dtype;
    std::byte* const rounded =
        index.value_indices ? scratch : problem_.out + block.first_entry * GetByteWidth(dtype);
    if (needs_rounding_)
      GetKernels(dtype).apply_epilogue({sums, 0}, {rounded, 0}, 1, block.entry_count, {});
    return !index.value_indices || ScatterValues(index, block.first_entry, block.entry_count, dtype,
                                                 needs_rounding_ ? rounded : sums, problem_.out);
  }

  const SddmmProblem<Index>& problem_;
  const bool needs_rounding_;
  const int64_t sum_bytes_;
  // In the order of the compressed index. Null if each block's sums are kept in a thread-local
  // buffer.
  std::byte* all_sums_ = nullptr;
  Scratch scratch_;
};

}  // namespace jaxops::cpu
