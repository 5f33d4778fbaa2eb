// Bounds checks of indices, and the poison value that replaces a result after one fails.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "xla_ffi/common/dtype.h"
#include "xla_ffi/common/portable.h"

namespace jaxops {

enum class IndexArray : int32_t {
  kIndptr,
  kIndices,
  kValueIndices,
  kRow,
  kCol,
  kArgIndices,
  kGuard,
  kSelection,
  kResultIndptr
};

// The condition low <= value < high, where `value` is array[position].
struct IndexCheck {
  IndexArray array;
  int64_t position;
  int64_t value;
  int64_t low;
  int64_t high;

  JAXOPS_HOST_DEVICE bool IsSatisfied() const { return low <= value && value < high; }

  std::string FormatCondition() const;
  std::string FormatMessage() const;
};

template <class Pointers>
JAXOPS_HOST_DEVICE IndexCheck CheckIndptr(const Pointers& indptr, int64_t row, int64_t capacity) {
  if (row == 0) return {IndexArray::kIndptr, 0, indptr[0], 0, 1};
  return {IndexArray::kIndptr, row, indptr[row], indptr[row - 1], capacity + 1};
}

template <class Indices>
JAXOPS_HOST_DEVICE IndexCheck CheckIndex(IndexArray array, const Indices& indices, int64_t position,
                                         int64_t bound) {
  return {array, position, indices[position], 0, bound};
}

// Like std::source_location, which device code cannot use.
struct SourceLocation {
  const char* file;
  const char* function;
  int32_t line;

  JAXOPS_HOST_DEVICE static constexpr SourceLocation GetCurrent(
      const char* file = __builtin_FILE(), const char* function = __builtin_FUNCTION(),
      int32_t line = __builtin_LINE()) {
    return {file, function, line};
  }
};

// Overwrites an element with NaN, or with the minimum of an integer dtype. A poisoned compressed
// index is itself invalid, so every product with it is poisoned too.
inline void PoisonElement(DType type, std::byte* data, int64_t element) {
  if (type == DType::kS32) {
    reinterpret_cast<int32_t*>(data)[element] = INT32_MIN;
  } else if (type == DType::kS64) {
    reinterpret_cast<int64_t*>(data)[element] = INT64_MIN;
  } else {
    // All ones is a NaN in every floating format.
    for (int64_t i = 0; i < GetByteWidth(type); ++i)
      data[element * GetByteWidth(type) + i] = std::byte{0xff};
  }
}

}  // namespace jaxops
