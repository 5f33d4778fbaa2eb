// A matrix's guard: a few words that any arithmetic on its index leaves changes as well.
// jaxops/_src/ops/common/guard.py defines them, and they are part of the stored format.
#pragma once

#include <cstdint>

#include "xla_ffi/common/index_check.h"
#include "xla_ffi/common/portable.h"

namespace jaxops {

inline constexpr int kGuardLength = 32;
inline constexpr int kGuardSeedIndex = 2;

JAXOPS_HOST_DEVICE inline int32_t GetGuardWord(uint32_t index, uint32_t seed) {
  if (index <= kGuardSeedIndex) return index < kGuardSeedIndex ? index : seed;
  const uint32_t mixed = (seed + index * 0x9e3779b9u) * 0x85ebca6bu;
  return (mixed ^ mixed >> 15) * 0xc2b2ae35u;
}

// Consecutive guards of int32 or int64 words. Only the low 32 bits of a word count.
struct Guards {
  const int32_t* data = nullptr;
  int64_t count = 0;
  int stride = 1;  // 2 for int64 words, on a little-endian machine.

  // Returns the first failing check of guard `guard_index`, or its last check if none fails.
  JAXOPS_HOST_DEVICE IndexCheck CheckGuard(int64_t guard_index) const {
    const int32_t* const words = data + guard_index * kGuardLength * stride;
    const uint32_t seed = words[kGuardSeedIndex * stride];
    int index = 0;
    while (index < kGuardLength - 1 && words[index * stride] == GetGuardWord(index, seed)) ++index;
    const int64_t expected = GetGuardWord(index, seed);
    return {IndexArray::kGuard, index, words[index * stride], expected, expected + 1};
  }
};

}  // namespace jaxops
