// The C++ type of each dtype, for scalar loops.
#pragma once

#include <complex>
#include <cstdint>
#include <stdexcept>

#include "xla_ffi/common/dtype.h"

namespace jaxops::cpu {

// Calls f with a zero of that type. Integers are unsigned, so that they wrap.
template <class F>
void DispatchArithmeticType(DType dtype, const F& f) {
  switch (dtype) {
    case DType::kF32:
      return f(float{});
    case DType::kF64:
      return f(double{});
    case DType::kC64:
      return f(std::complex<float>{});
    case DType::kC128:
      return f(std::complex<double>{});
    case DType::kS32:
      return f(uint32_t{});
    case DType::kS64:
      return f(uint64_t{});
    default:
      throw std::invalid_argument("expected values of at least 32 bits, got half precision");
  }
}

}  // namespace jaxops::cpu
