// The interface between the drivers, which are compiled once, and the kernels in simd/, which are
// compiled for each instruction set. A kernel processes one cache-sized block, with 32-bit indices
// and with values in the accumulation dtype.
#pragma once

#include <cstddef>
#include <cstdint>

#include "xla_ffi/common/dtype.h"

namespace jaxops::cpu {

// The limits of one kernel call. Only a row with more entries is split into segments.
inline constexpr int64_t kMaxBlockEntries = 4096;
inline constexpr int64_t kMaxBlockRows = 1024;

// An i-node is a run of consecutive rows with identical columns, which share each load of a dense
// row. Finite-element matrices mostly have three unknowns per node.
inline constexpr int kInodeRows = 3;

// The upper bound on Strip::prefetch_distance.
inline constexpr int64_t kMaxPrefetchDistance = 64;

// Which cache lines of the dense rows a kernel prefetches.
enum class PrefetchMode { kNone, kAlternateLines, kAllLines };

// Rows of a dense array. Strides are in bytes, and widths in elements.
struct ConstRows {
  const std::byte* data;
  int64_t stride;
};

struct Rows {
  std::byte* data;
  int64_t stride;
};

// Consecutive sparse rows, and a strip of the dense rows that their columns select.
struct Strip {
  int64_t row_count;
  const int32_t* row_starts;  // [row_count + 1]. Entry 0 is at row_starts[0].
  // Not bounds-checked yet. Readable up to `prefetch_distance` elements past the last entry.
  const int32_t* columns;
  int64_t prefetch_distance;  // In entries. 0 disables prefetching.
  int64_t dense_row_count;
  ConstRows dense;
  int64_t width;  // At most Kernels::max_vectors * Kernels::lanes.
  // Whether each dense row consists of whole vectors, the last of which ends at column `width`.
  bool is_packed = false;
  bool is_streamed = false;  // Whether the sparse matrix exceeds L3.
  bool has_fast_gathers = false;
  bool prefetches_alternate_lines = false;
};

// The arrays of values and dot products, for a kernel that accesses them through `value_indices`.
struct IndexedValues {
  static constexpr int64_t kPrefetchDistance = 32;

  // Not bounds-checked yet. Readable up to kPrefetchDistance elements past the last entry.
  const int32_t* value_indices;
  int64_t capacity;
  const std::byte* values;
  std::byte* dots;  // May alias `values`.
};

// Thrown by a kernel before it would use a column or a value index that is out of range.
struct InvalidIndexError {};
[[noreturn, gnu::cold]] void ThrowInvalidIndex();

// The epilogue is out = beta * out + alpha * sum. Null pointers mean alpha = 1 and beta = 0.
struct Scaling {
  const std::byte* alpha = nullptr;
  const std::byte* beta = nullptr;
};

// Selects max or min, and where to store the arg indices, as MinMaxState defines them.
struct MinMaxOptions {
  bool is_max;
  int64_t first_entry;  // The position of the strip's first entry in its compressed index.
  Rows arg_indices;     // Null if they are not requested.
};

// Out-of-order execution overlaps the cache misses of a strip of up to this many bytes.
inline constexpr int64_t kMaxBytesWithoutPrefetch = 8;

// `spmm_minmax` needs two registers per vector, and each further width adds much build time.
inline constexpr int kMaxMinMaxVectors = 4;

// `spmm_sddmm` needs two registers per vector. It is also the width of SDDMM panels.
inline constexpr int kMaxFusedVectors = 8;

// `spmm_scatter` stores each dense row that it loads, so it is faster only for narrow rows.
inline constexpr int64_t kMaxScatterBytes = 64;

// The kernels for one dtype.
struct Kernels {
  int64_t lanes;                      // Elements in one accumulator vector.
  int64_t max_vectors;                // Accumulator vectors that fit in registers.
  bool can_prefetch_alternate_lines;  // Whether PrefetchMode::kAlternateLines is implemented.

  // sums[r] = the sum of values[e] * dense[columns[e]] over the entries of row r.
  void (*spmm)(const Strip& strip, const std::byte* values, Rows sums);
  // `spmm` with the maximum or minimum term instead of the sum. Null for complex dtypes.
  void (*spmm_minmax)(const Strip& strip, const std::byte* values, Rows out, MinMaxOptions options);
  // sums[e] = left[r] . dense[columns[e]] for each entry of each row r.
  void (*sddmm)(const Strip& strip, ConstRows left, std::byte* sums);
  // The maximum of `count` indices, compared as unsigned.
  uint32_t (*find_max_index)(const int32_t* indices, int64_t count);
  // Converts `count` elements to the accumulation dtype.
  void (*widen)(const std::byte* elements, std::byte* sums, int64_t count);
  // Scales `sums` and rounds them to this dtype.
  void (*apply_epilogue)(ConstRows sums, Rows out, int64_t row_count, int64_t width,
                         Scaling scaling);
  // total += sums, in the accumulation dtype.
  void (*add)(const std::byte* sums, std::byte* total, int64_t width);
  // to[r][c] = from[r][c]
  void (*copy)(ConstRows from, Rows to, int64_t row_count, int64_t width);
  // to[c][r] = from[r][c]
  void (*swap_axes)(ConstRows from, Rows to, int64_t row_count, int64_t column_count);

  // Only float32 and float64 have the following kernels.
  //
  // As in SoftmaxProblem. Each array must be padded by one vector.
  void (*softmax)(int64_t row_count, const int32_t* row_starts, const std::byte* values,
                  std::byte* out) = nullptr;
  void (*softmax_tangent)(int64_t row_count, const int32_t* row_starts, const std::byte* weights,
                          const std::byte* tangents, std::byte* out) = nullptr;
  int64_t max_inode_vectors = 0;
  // `spmm` for a matrix with i-nodes. Never prefetches.
  void (*spmm_inodes)(const Strip& strip, const std::byte* values, Rows sums) = nullptr;
  // Fused `spmm` and `sddmm`, for at most kMaxFusedVectors.
  void (*spmm_sddmm)(const Strip& strip, const std::byte* values, Rows sums, ConstRows left,
                     std::byte* dots) = nullptr;
  // `spmm_sddmm` with indirect access to the values and dot products. A strip with
  // `prefetches_alternate_lines` must be at most one cache line wide.
  void (*spmm_sddmm_indexed)(const Strip& strip, const IndexedValues& indexed, Rows sums,
                             ConstRows left) = nullptr;
  // The transpose of `spmm`, which writes to the strip:
  // dense[columns[e]] += values[e] * left[r].
  void (*spmm_scatter)(const Strip& strip, const std::byte* values, ConstRows left) = nullptr;
  // Fused `spmm_scatter` and `sddmm`. `right` holds the dense rows for the latter, with the stride
  // of `strip.dense`.
  void (*spmm_scatter_sddmm)(const Strip& strip, const std::byte* values, ConstRows left,
                             const std::byte* right, std::byte* dots) = nullptr;
};

// The widest strip of any instruction set.
inline constexpr int64_t kMaxStripBytes = 1024;

// One namespace for each build of simd/kernels.cc.
namespace baseline {
const Kernels& GetKernels(DType type);
}
namespace avx2 {
const Kernels& GetKernels(DType type);
}
namespace avx512 {
const Kernels& GetKernels(DType type);
}

}  // namespace jaxops::cpu
