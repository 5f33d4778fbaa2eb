// The interface between drivers/messages.cc and simd/messages.cc, which is compiled for each
// instruction set. The driver validates the indices, and resolves broadcasting into offsets.
#pragma once

#include <cstddef>
#include <cstdint>

#include "xla_ffi/common/messages.h"

namespace jaxops::cpu {

// In entries. The index arrays of a MessageBlock are readable this far past their end.
inline constexpr int64_t kMessagePrefetchDistance = 8;

// Offsets within the rows of the arrays, in elements.
struct FeatureOffsets {
  int64_t left, right, selection, out;
  int64_t first_lane;  // The lanes before it overlap the previous vector.
};

struct IndexedRows {
  std::byte* data;
  int64_t stride;          // In bytes.
  const int64_t* indices;  // The row for each entry or, for a result, each group. Null if absent.
  int64_t prefetch_bytes;  // Of each row.
  bool is_broadcast;       // Whether one element fills all lanes of a vector.
};

// A MessageProduct on some entries. A group is the entries that make up one row of `out`.
struct MessageBlock {
  IndexedRows left, right, selection, out;
  const int64_t* slots;
  const int64_t* group_starts;  // Null if each entry is a group.
  // Each of `outputs` is a vector of `out`, or one element if out.is_broadcast. It reduces the
  // vectors at those offsets plus each of `summands`.
  const FeatureOffsets* outputs;
  int64_t output_count;
  const FeatureOffsets* summands;
  int64_t summand_count;
  bool is_add;
  bool is_rounded;  // Whether `out` has the operands' dtype, and not the accumulation dtype.
  bool is_max;
  int64_t first_entry;   // The position of entry 0 in the compressed index.
  int32_t* arg_indices;  // With the rows of `out`.
  int64_t out_width;
};

struct MessageKernel {
  int64_t lanes;  // In each vector.
  void (*run)(const MessageBlock& block, int64_t first_group, int64_t end_group);
  // Both products of a block, if the kernels of both have this and they are a pullback. With
  // `is_streamed`, the rows of by_slot.out must be whole cache lines, and bypass the caches.
  void (*run_pullback)(const MessageBlock& by_row, const MessageBlock& by_slot, int64_t group_count,
                       bool is_streamed) = nullptr;
};

using MessageKernelSelector = MessageKernel(const MessageProduct& product);

namespace baseline {
MessageKernelSelector SelectMessageKernel;
}
namespace avx2 {
MessageKernelSelector SelectMessageKernel;
}
namespace avx512 {
MessageKernelSelector SelectMessageKernel;
}

}  // namespace jaxops::cpu
