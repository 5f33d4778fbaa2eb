// A kernel reports only that some index is invalid. These serial scans then find the first one, so
// that the error message does not depend on thread timing.
#pragma once

#include <cstdint>
#include <optional>

#include "xla_ffi/common/index_check.h"
#include "xla_ffi/common/problem.h"

namespace jaxops::cpu {

struct IndexViolation {
  IndexCheck check;
  SourceLocation location;
};

inline std::optional<IndexViolation> GetViolation(
    const IndexCheck& check, SourceLocation location = SourceLocation::GetCurrent()) {
  if (check.IsSatisfied()) return std::nullopt;
  return IndexViolation{check, location};
}

template <class Index>
std::optional<IndexViolation> FindViolation(const CompressedIndex<Index>& index) {
  for (int64_t r = 0; r <= index.row_count; ++r) {
    if (auto violation = GetViolation(CheckIndptr(index.indptr, r, index.capacity))) {
      return violation;
    }
  }
  for (int64_t e = 0; e < index.nnz(); ++e) {
    if (auto violation =
            GetViolation(CheckIndex(IndexArray::kIndices, index.indices, e, index.column_count)))
      return violation;
  }
  for (int64_t e = 0; index.value_indices && e < index.capacity; ++e) {
    if (auto violation = GetViolation(
            CheckIndex(IndexArray::kValueIndices, index.value_indices, e, index.capacity)))
      return violation;
  }
  return std::nullopt;
}

// For a problem whose only indices are those of its `csr_index`.
template <class Problem>
  requires requires(Problem problem) { problem.csr_index; }
std::optional<IndexViolation> FindViolation(const Problem& problem) {
  return FindViolation(problem.csr_index);
}

template <class Index>
std::optional<IndexViolation> FindViolation(const SpmmProblem<Index>& problem) {
  const auto violation = FindViolation(problem.csr_index);
  return violation || !problem.csc_index.indptr ? violation : FindViolation(problem.csc_index);
}

template <class Index>
std::optional<IndexViolation> FindViolation(const ArgCotangentProblem<Index>& problem) {
  if (auto violation = FindViolation(problem.csr_index)) return violation;
  for (int64_t offset = 0; offset < problem.csr_index.row_count * problem.width; ++offset) {
    if (problem.arg_indices[offset] == 0) continue;
    const Index* const row = problem.csr_index.indptr + offset / problem.width;
    const IndexCheck check{IndexArray::kArgIndices, offset, problem.arg_indices[offset],
                           row[0] + int64_t{1}, row[1] + int64_t{1}};
    if (auto violation = GetViolation(check); violation && row[0] < row[1]) return violation;
  }
  return std::nullopt;
}

template <class Index>
std::optional<IndexViolation> FindViolation(const Coordinates<Index>& coordinates) {
  for (int64_t e = 0; e < coordinates.capacity; ++e) {
    if (!coordinates.mask[e]) continue;
    if (auto violation =
            GetViolation(CheckIndex(IndexArray::kRow, coordinates.row, e, coordinates.row_count)))
      return violation;
    if (auto violation = GetViolation(
            CheckIndex(IndexArray::kCol, coordinates.col, e, coordinates.column_count)))
      return violation;
  }
  return std::nullopt;
}

}  // namespace jaxops::cpu
