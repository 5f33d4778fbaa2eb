// Chooses how an operation runs. A plan depends on shapes alone, never on the device or the
// indices, so Python can size the buffers while tracing and the order of every sum is fixed.
#pragma once

#include <cstdint>

#include "xla_ffi/common/call.h"

namespace jaxops::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr int kMaxBlockSize = 256;
inline constexpr int kVectorBytes = 16;

// Where lanes lie along the width, a subwarp has at least this many. It is also the unroll factor.
inline constexpr int kMinWideLaneCount = 4;

// Attention sums the cotangent of its weights over the nodes in at most this many parts.
inline constexpr int64_t kMaxWeightPartialCount = 1024;

enum class Operation {
  kAttention,
  kSpmm,
  kSddmm,
  kSpmmBackward,
  kMinMax,
  kMinMaxDenseGradient,
  kMinMaxValuesGradient,
  kSoftmax,
};

// Whether the operation gives a dot product for each entry.
constexpr bool HasDots(Operation operation) {
  return operation == Operation::kSddmm || operation == Operation::kSpmmBackward ||
         operation == Operation::kMinMaxValuesGradient;
}

struct ProblemSize {
  int64_t batch_size;
  int64_t row_count;
  int64_t capacity;
  int64_t width;
  int64_t operand_row_count;  // Of the dense operand that is gathered, over its whole batch.
  DType dtype;
};

struct Plan {
  Operation operation;
  ProblemSize size;

  int segment_length;        // The most entries that one subwarp takes at a time.
  bool is_narrow = false;    // Lanes lie along a segment's entries, and not along the width.
  int lane_count = 0;        // In a subwarp: a power of two, up to kWarpSize.
  int vector_length = 1;     // Elements in one load of a dense row.
  int vectors_per_lane = 1;  // 1 or 2.

  int64_t GetVectorCount() const { return CeilDiv(size.width, vector_length); }

  // A tile is the part of a dense row that one subwarp covers.
  int64_t GetTileCount() const { return CeilDiv(GetVectorCount(), lane_count * vectors_per_lane); }

  // Whether the gathered operand is first copied into rows that hold whole vectors.
  bool PadsOperand() const { return size.width % vector_length != 0; }

  // The size of the partial result that one segment of a long row leaves.
  int64_t GetPartialBytes() const;
};

Plan MakePlan(Operation operation, const ProblemSize& size);

// Whether kSpmmBackward is faster than kSddmm in the order of the values and a separate kSpmm.
// `has_value_indices` is true if the values are not in the order of the compressed index.
bool ShouldFuseGradients(const ProblemSize& size, bool has_value_indices);

}  // namespace jaxops::cuda
