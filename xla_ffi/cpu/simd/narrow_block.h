// Sparse rows and a contiguous dense operand of one or two columns, for kernels whose lanes run
// along the entries.
#pragma once

#include "xla_ffi/cpu/simd/strip.h"

namespace jaxops::cpu::JAXOPS_ISA {

// Kernels take it by value, since a store through std::byte* could alias a referenced one.
template <class T, int kColumns>
struct NarrowBlock {
  using Scalar = T;
  using Row = Vector<T, kColumns>;
  static constexpr int kWidth = kColumns;

  NarrowBlock(const Strip& strip, const std::byte* staged_values, std::byte* out_data)
      : row_count(strip.row_count),
        row_starts(strip.row_starts),
        first_entry(strip.row_starts[0]),
        columns(strip.columns),
        values(reinterpret_cast<const T*>(staged_values)),
        dense_row_count(strip.dense_row_count),
        dense(strip.dense.data),
        out(out_data),
        is_streamed(strip.is_streamed) {}

  JAXOPS_INLINE int64_t GetRowStart(int64_t row) const { return row_starts[row] - first_entry; }

  // Calls process(Int<row count>, first row) for each i-node and each remaining single row.
  template <bool kHasInodes, class Process>
  JAXOPS_INLINE void ForEachInode(const Process& process) const {
    for (int64_t r = 0; r < row_count;) {
      if (kHasInodes && r + kInodeRows <= row_count &&
          IsInode(row_starts + r, columns + GetRowStart(r))) {
        process(Int<kInodeRows>(), r);
        r += kInodeRows;
      } else {
        process(Int<1>(), r++);
      }
    }
  }

  const int64_t row_count;
  const int32_t* const row_starts;
  const int64_t first_entry;
  const int32_t* const columns;
  const T* const values;
  const int64_t dense_row_count;
  const std::byte* const dense;
  std::byte* const out;
  const bool is_streamed;
};

}  // namespace jaxops::cpu::JAXOPS_ISA
