// Both half types, on the CPU kernels' conversions.
#pragma once

#define JAXOPS_ISA emulated
#include "xla_ffi/cpu/simd/element.h"

template <class Format>
struct EmulatedHalf {
  uint16_t bits;

  EmulatedHalf() = default;
  explicit EmulatedHalf(float value) {
    Format::template Store<1>(reinterpret_cast<std::byte*>(&bits), value);
  }
  explicit operator float() const {
    const uint16_t copy = bits;
    return Format::template Load<1>(reinterpret_cast<const std::byte*>(&copy));
  }
};

using __half = EmulatedHalf<jaxops::cpu::emulated::Float16>;
using __nv_bfloat16 = EmulatedHalf<jaxops::cpu::emulated::BFloat16>;
