#include "xla_ffi/common/index_check.h"

namespace jaxops {
namespace {

std::string FormatElement(const IndexCheck& check) {
  constexpr const char* kNames[] = {"indptr", "indices",   "value_indices",
                                    "row",    "col",       "arg_indices",
                                    "guard",  "selection", "result.indptr"};
  return std::string(kNames[static_cast<int>(check.array)]) + '[' + std::to_string(check.position) +
         ']';
}

const char* DescribeRule(IndexArray array) {
  switch (array) {
    case IndexArray::kIndptr:
      return "indptr starts at 0, never decreases and ends within the capacity";
    case IndexArray::kValueIndices:
      return "the matrix's derived arrays were changed after it was built";
    case IndexArray::kGuard:
      return "the matrix's index leaves were changed after it was built, as by arithmetic on every "
             "leaf of a model. Update only the floating-point leaves, or use with_data or "
             "with_static_pattern. For other indices, build a new matrix";
    case IndexArray::kArgIndices:
      return "an arg index must refer to an entry of its row";
    case IndexArray::kResultIndptr:
      return "the result has more entries than its capacity";
    default:
      return "an index must lie within the matrix";
  }
}

}  // namespace

std::string IndexCheck::FormatCondition() const {
  return std::to_string(low) + " <= " + FormatElement(*this) + " < " + std::to_string(high);
}

std::string IndexCheck::FormatMessage() const {
  return FormatElement(*this) + " = " + std::to_string(value) + " is outside [" +
         std::to_string(low) + ", " + std::to_string(high) + "): " + DescribeRule(array);
}

}  // namespace jaxops
