// How a driver traverses the operands of a product.
#pragma once

#include <cstdint>
#include <string>

#include "xla_ffi/cpu/kernels.h"

namespace jaxops::cpu {

enum class Packing {
  // Each block of rows reads all strips of the dense operand where they are.
  kNone,
  // Each strip is copied to an aligned panel, which stays in cache while all rows read it.
  kConcurrentPanels,
  // Likewise, one panel after another, since all of them add to the same dot products.
  kSerialPanels,
};

enum class ValueAccess {
  // The driver stages each block's values, and gathers them if there are value indices.
  kPerBlock,
  // The driver gathers all values once, for use with several panels.
  kPregathered,
  // The fused kernel loads values and stores dot products through the value indices.
  kInKernel,
  // Likewise, after the values are copied to the SDDMM output. An entry then accesses one cache
  // line instead of two.
  kInKernelAliased,
};

struct Plan {
  int64_t strip_width;  // The dense columns that one kernel call covers.
  Packing packing = Packing::kNone;
  PrefetchMode prefetch = PrefetchMode::kNone;
  int64_t prefetch_distance = 0;  // In entries. It is 0 exactly for PrefetchMode::kNone.
  ValueAccess value_access = ValueAccess::kPerBlock;
  int64_t chunk_count = 1;  // For a scatter, also the number of partial results.
  int64_t cost = 0;         // In the units of parallel.h.
  bool has_inodes = false;
  bool is_streamed = false;       // As in Strip.
  bool has_fast_gathers = false;  // As in Machine.

  bool IsPacked() const { return packing != Packing::kNone; }

  bool IndexesValuesInKernel() const {
    return value_access == ValueAccess::kInKernel || value_access == ValueAccess::kInKernelAliased;
  }
};

// Returns one line without the cost and the fields that have their defaults, such as
// "strip_width=64 chunks=32 packing=concurrent prefetch=all_lines:12".
std::string FormatPlan(const Plan& plan);

}  // namespace jaxops::cpu
