// The operations whose result is a new pattern, for int32_t and int64_t indices. Each returns false
// for an invalid index or a result beyond its capacity, without any access out of bounds.
#pragma once

#include <cstddef>
#include <cstdint>

#include "xla_ffi/common/problem.h"
#include "xla_ffi/cpu/runtime/parallel.h"

namespace jaxops::cpu {

// A pattern that is being built. `indices` gets 0 for padding. If the entries exceed `capacity`,
// only the last element of `indptr` is meaningful: it is their count, saturated.
template <class Index>
struct PatternBuffers {
  int64_t row_count;
  int64_t capacity;
  Index* indptr;   // [row_count + 1]
  Index* indices;  // [capacity]
};

// The union of two patterns of one shape, with sorted rows and no duplicates.
template <class Index>
struct MergeProblem {
  CompressedIndex<Index> a, b;
  PatternBuffers<Index> out;
  // For each slot of `a` and of `b`, its slot in `out`, or out.capacity for padding.
  Index *a_inverse, *b_inverse;
};

// Row r of `out` is row rows[r] of `a`.
template <class Index>
struct SelectRowsProblem {
  CompressedIndex<Index> a;
  const Index* rows;  // [out.row_count]
  PatternBuffers<Index> out;
  Index* source_slots;  // For each slot of `out`, its slot in `a`, or a.capacity for padding.
};

// The pattern of a @ b, with sorted rows and no duplicates.
template <class Index>
struct SpgemmPatternProblem {
  CompressedIndex<Index> a, b;
  PatternBuffers<Index> out;
};

// The gradient of the sum of a[i, k] * b[k, j] * c[i, j] in the values of `c`, which is a @ b, or
// in those of `a`. The pattern of `c` contains that of a @ b and has no duplicates. All values are
// in the order of their index's entries, and padding gets 0.
template <class Index>
struct SpgemmValuesProblem {
  CompressedIndex<Index> a, b, c;
  DType dtype;  // Not half precision.
  bool computes_a;
  const std::byte* b_values;
  const std::byte* other_values;  // Those of `c` if computes_a, and otherwise those of `a`.
  std::byte* out;
};

// Values, and for each result of a gather or each term of a sum, a slot. A slot from the capacity
// on is padding: it reads 0, and what is sent to it is dropped. A negative one is invalid.
template <class Index>
struct SlotOperand {
  int64_t slot_count;
  const Index* slots;
  const std::byte* values;
};

// out[i] = values[slots[i]]
template <class Index>
struct GatherSlotsProblem {
  SlotOperand<Index> operand;
  int64_t capacity;  // Of the values.
  DType dtype;
  std::byte* out;
};

// out[slots[i]] += values[i], from zero.
template <class Index>
struct SumSlotsProblem {
  SlotOperand<Index> operands[2];
  int64_t capacity;  // Of `out`.
  DType dtype;       // Not half precision.
  std::byte* out;
};

template <class Index>
bool Solve(const GatherSlotsProblem<Index>& problem, const Executor& executor);

template <class Index>
bool Solve(const SumSlotsProblem<Index>& problem, const Executor& executor);

template <class Index>
bool Solve(const MergeProblem<Index>& problem, const Executor& executor);

template <class Index>
bool Solve(const SelectRowsProblem<Index>& problem, const Executor& executor);

template <class Index>
bool Solve(const SpgemmPatternProblem<Index>& problem, const Executor& executor);

template <class Index>
bool Solve(const SpgemmValuesProblem<Index>& problem, const Executor& executor);

// The number of entries in the pattern of a @ b, or -1 for an invalid index.
template <class Index>
int64_t CountProductEntries(const CompressedIndex<Index>& a, const CompressedIndex<Index>& b,
                            const Executor& executor);

}  // namespace jaxops::cpu
