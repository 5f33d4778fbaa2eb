// The inputs and outputs of each operation, without XLA's types. The sizes in these structs are
// trusted, and the contents of the index arrays are not.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>

#include "xla_ffi/common/dtype.h"
#include "xla_ffi/common/reduction.h"

namespace jaxops {

// Kernels hold a row or column index in 32 bits. Entry indices and dense offsets take 64.
inline constexpr int64_t kMaxDimension = std::numeric_limits<int32_t>::max();

// A sparsity pattern grouped by row. Grouped by column, it is the compressed index of the
// transpose.
template <class Index>
struct CompressedIndex {
  int64_t row_count;
  int64_t column_count;
  int64_t capacity;
  const Index* indptr;   // [row_count + 1]. Entries from nnz() on are padding.
  const Index* indices;  // [capacity]
  // [capacity], the slot of each entry's value. Null if entry e has slot e.
  const Index* value_indices;

  int64_t nnz() const { return indptr[row_count]; }
};

// out = beta * out + alpha * (A @ b), where a zero beta never reads out.
template <class Index>
struct SpmmProblem {
  CompressedIndex<Index> csr_index;
  int64_t width;
  DType dtype;
  DType out_dtype;          // dtype or GetAccumulationDType(dtype)
  const std::byte* values;  // [capacity]
  const std::byte* b;       // [column_count, width]
  std::byte* out;           // [row_count, width]
  const std::byte* alpha;   // Scalars of the accumulation dtype. Both are null for A @ b.
  const std::byte* beta;
  // Makes b [width, column_count] and out [width, row_count]. Excludes alpha.
  bool column_major;
  Reduction reduction;   // kMax and kMin exclude alpha and column_major.
  int32_t* arg_indices;  // [row_count, width], as in MinMaxState. Null if not requested.
  // The same pattern grouped by column, if the values are in that order. Its arrays are null
  // otherwise, and always with alpha, kMax or kMin.
  CompressedIndex<Index> csc_index = {};
};

// out[slot] = u[row] . v[col] for each entry, and 0 for padding.
template <class Index>
struct SddmmProblem {
  CompressedIndex<Index> csr_index;
  int64_t width;
  DType dtype;
  DType out_dtype;     // dtype or GetAccumulationDType(dtype)
  const std::byte* u;  // [row_count, width]
  const std::byte* v;  // [column_count, width]
  std::byte* out;      // [capacity]
};

// The softmax over each row's values, and 0 for padding. With `tangents`, its directional
// derivative at the point whose softmax is `values`.
template <class Index>
struct SoftmaxProblem {
  CompressedIndex<Index> csr_index;
  DType dtype;                // kF32 or kF64
  const std::byte* values;    // [capacity]
  const std::byte* tangents;  // [capacity], or null
  std::byte* out;             // [capacity]
};

// The cotangent of the values or of b, given that of the result of a max or a min. An arg index of
// 0 selects no entry, even in a nonempty row: JAX fills the residuals of an untaken branch with
// zeros.
template <class Index>
struct ArgCotangentProblem {
  CompressedIndex<Index> csr_index;
  int64_t width;
  DType dtype;  // kF32 or kF64
  bool of_values;
  const int32_t* arg_indices;  // [row_count, width], as in MinMaxState. Untrusted.
  const std::byte* cotangent;  // [row_count, width]
  const std::byte* other;      // b if of_values, and otherwise the values
  std::byte* out;              // [capacity] if of_values, and otherwise [column_count, width]
};

// out[c][r] = x[r][c]
struct SwapAxesProblem {
  int64_t row_count;
  int64_t column_count;
  DType dtype;
  const std::byte* x;
  std::byte* out;
};

// COO indices in any order.
template <class Index>
struct Coordinates {
  int64_t row_count;
  int64_t column_count;
  int64_t capacity;
  const Index* row;  // [capacity]
  const Index* col;  // [capacity]
  const bool* mask;  // [capacity], false for padding
};

// The writable arrays of a CompressedIndex. Padding comes last in `value_indices`, which is
// therefore a permutation of all slots.
template <class Index>
struct CompressedIndexBuffers {
  Index* indptr;
  Index* indices;
  Index* value_indices;
};

}  // namespace jaxops
