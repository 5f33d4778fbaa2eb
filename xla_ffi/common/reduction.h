// The reductions over a row's terms.
#pragma once

#include <cstdint>
#include <type_traits>

#include "xla_ffi/common/portable.h"

namespace jaxops {

enum class Reduction { kSum, kMax, kMin };

// The maximum or minimum of some terms, and its arg index. The all-zero state is that of no terms,
// and its value is the result of an empty row.
template <class T>
struct MinMaxState {
  T value;
  int32_t arg_index;  // The entry's position in its compressed index, counted from 1.

  // NaN takes precedence over every number, and the earlier entry breaks a tie. So the operation is
  // commutative and associative.
  JAXOPS_HOST_DEVICE void Combine(const MinMaxState& other, Reduction reduction) {
    if (other.arg_index == 0) return;
    const bool is_better = IsBetter(other.value, value, reduction);
    const bool is_tie = !is_better && !IsBetter(value, other.value, reduction);
    if (arg_index == 0 || is_better || (is_tie && other.arg_index < arg_index)) *this = other;
  }

  // Combine, for an entry that is later than all previous ones.
  JAXOPS_HOST_DEVICE void Append(const MinMaxState& next, Reduction reduction) {
    if (arg_index == 0 || IsBetter(next.value, value, reduction)) *this = next;
  }

 private:
  // Kernels keep integers unsigned, so that overflow wraps.
  using Ordered =
      std::conditional_t<std::is_integral_v<T>, std::make_signed<T>, std::type_identity<T>>::type;

  JAXOPS_HOST_DEVICE static bool IsBetter(Ordered a, Ordered b, Reduction reduction) {
    return b == b && !(reduction == Reduction::kMax ? a <= b : a >= b);
  }
};

}  // namespace jaxops
