// The element types that kernels compute in.
#pragma once

#include <cstdint>
#include <type_traits>

#include "xla_ffi/common/portable.h"

namespace jaxops {

enum class DType { kF16, kBF16, kF32, kF64, kC64, kC128, kS32, kS64 };

JAXOPS_HOST_DEVICE constexpr int64_t GetByteWidth(DType type) {
  switch (type) {
    case DType::kF16:
    case DType::kBF16:
      return 2;
    case DType::kF32:
    case DType::kS32:
      return 4;
    case DType::kF64:
    case DType::kC64:
    case DType::kS64:
      return 8;
    case DType::kC128:
      return 16;
  }
  return 0;
}

constexpr bool IsRealFloating(DType type) {
  return type == DType::kF16 || type == DType::kBF16 || type == DType::kF32 || type == DType::kF64;
}

// Calls f with GetByteWidth(type) as a std::integral_constant.
template <class F>
void DispatchByteWidth(DType type, const F& f) {
  switch (GetByteWidth(type)) {
    case 2:
      return f(std::integral_constant<int, 2>());
    case 4:
      return f(std::integral_constant<int, 4>());
    case 8:
      return f(std::integral_constant<int, 8>());
    default:
      return f(std::integral_constant<int, 16>());
  }
}

// Half precision is accumulated in float32 and rounded once.
constexpr DType GetAccumulationDType(DType type) {
  return type == DType::kF16 || type == DType::kBF16 ? DType::kF32 : type;
}

}  // namespace jaxops
