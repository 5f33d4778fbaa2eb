// Transposes a dense matrix, one tile at a time.
#include <algorithm>

#include "xla_ffi/cpu/operations.h"
#include "xla_ffi/cpu/runtime/isa.h"
#include "xla_ffi/cpu/runtime/memory.h"

namespace jaxops::cpu {

void SwapAxes(const SwapAxesProblem& problem, const Executor& executor) {
  const int64_t row_count = problem.row_count;
  const int64_t column_count = problem.column_count;
  const int64_t element_bytes = GetByteWidth(problem.dtype);
  // A tile spans two cache lines of the shorter dimension, and fills half of L1.
  const int64_t short_tile_length = 2 * kCacheLineBytes / element_bytes;
  constexpr int64_t kLongTileLength = 128;
  const int64_t tile_rows = row_count < column_count ? short_tile_length : kLongTileLength;
  const int64_t tile_columns = row_count < column_count ? kLongTileLength : short_tile_length;
  const int64_t tiles_per_task = CeilDiv(std::min(row_count, column_count), short_tile_length);
  const int64_t cost = row_count * column_count * element_bytes / kCopyBytesPerCostUnit;
  ParallelFor(
      executor, CeilDiv(std::max(row_count, column_count), kLongTileLength), cost,
      [&](int64_t task) {
        for (int64_t tile = 0; tile < tiles_per_task; ++tile) {
          const int64_t r = (row_count < column_count ? tile : task) * tile_rows;
          const int64_t c = (row_count < column_count ? task : tile) * tile_columns;
          GetKernels(problem.dtype)
              .swap_axes(
                  {problem.x + (r * column_count + c) * element_bytes,
                   column_count * element_bytes},
                  {problem.out + (c * row_count + r) * element_bytes, row_count * element_bytes},
                  std::min(tile_rows, row_count - r), std::min(tile_columns, column_count - c));
        }
        return true;
      });
}

}  // namespace jaxops::cpu
