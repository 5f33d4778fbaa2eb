// The driver of fused attention, and its interface to the kernels of each instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

#include "xla_ffi/common/attention.h"

namespace jaxops::cpu {

struct Executor;

// Returns false if an index is invalid.
template <class Index>
bool Attend(const AttentionProblem<Index>& problem, const Executor& executor);

// In entries.
inline constexpr int64_t kAttentionPrefetchDistance = 4;

// Consecutive nodes, or one segment of a node's entries. Every index has been checked.
struct AttentionStrip {
  int64_t first_node, node_count;
  const int32_t* node_starts;  // [node_count + 1], from 0.
  const int32_t* neighbors;    // Readable up to kAttentionPrefetchDistance past the last entry.
  const int64_t* slots;        // Likewise. Uninitialized if no array has an element for each slot.
  bool is_first_segment, is_last_segment;
};

// The memory of one task, which processes its strips in order.
struct AttentionState {
  const std::byte* expanded_weights;  // [head_count, width]
  std::byte* running_statistics;      // [2, head_count]: the maxima and sums of an unfinished row.
  std::byte* weight_terms;            // [head_count, width], or null. Kernels add to it.
};

using AttentionKernel = void(const AttentionConfig&, const AttentionArrays<std::byte*>&,
                             const AttentionStrip&, const AttentionState&);

// One namespace for each build of simd/attention.cc.
namespace baseline {
AttentionKernel AttendStrip;
}
namespace avx2 {
AttentionKernel AttendStrip;
}
namespace avx512 {
AttentionKernel AttendStrip;
}

}  // namespace jaxops::cpu
