// The planner's rules for prefetching dense rows. tuning.h gives the reason for each.
#include <algorithm>

#include "xla_ffi/cpu/plan/planner.h"
#include "xla_ffi/cpu/runtime/memory.h"

namespace jaxops::cpu {

void Planner::SetPrefetch(PrefetchMode mode, int64_t distance, Plan& plan) {
  plan.prefetch = distance > 0 ? mode : PrefetchMode::kNone;
  plan.prefetch_distance = distance;
}

// Returns the distance for an operand or panel of `width` columns, or 0 for no prefetching.
int64_t Planner::SelectPrefetchDistance(int64_t width, int64_t strip_width) const {
  const int64_t operand_bytes = GetOperandBytes(width);
  const int64_t strip_bytes = std::min(strip_width, width) * element_bytes_;
  const bool is_single_line = strip_bytes <= kCacheLineBytes;
  const bool is_banded = stats_.has_column_locality;
  const double max_unprefetched_l2 =
      is_single_line ? tuning_.max_unprefetched_single_line_l2 : tuning_.max_unprefetched_l2;
  if (operand_bytes <= GetL2Multiple(max_unprefetched_l2) ||
      strip_bytes <= kMaxBytesWithoutPrefetch) {
    return 0;
  }
  if (is_banded) {
    const bool has_costly_misses =
        width * element_bytes_ / kCacheLineBytes >= tuning_.min_row_lines_for_banded_prefetch ||
        (!is_single_line && reuse_ < tuning_.min_reuse_for_no_banded_prefetch);
    if (!ExceedsL3(operand_bytes) || !has_costly_misses) return 0;
  }
  if (is_single_line) return tuning_.single_line_prefetch_distance;
  if (!ExceedsL3(operand_bytes)) {
    return std::clamp(tuning_.l3_prefetch_bytes / strip_bytes, tuning_.min_prefetch_distance,
                      tuning_.max_l3_prefetch_distance);
  }
  const bool has_avx512 =
      kernels_.lanes * GetByteWidth(GetAccumulationDType(stats_.dtype)) == kCacheLineBytes;
  const int64_t bytes_in_flight =
      has_avx512 ? tuning_.memory_prefetch_bytes_avx512 : tuning_.memory_prefetch_bytes;
  const int64_t banded_distance = is_banded && strip_width < width
                                      ? tuning_.banded_prefetch_rows * stats_.nnz / stats_.row_count
                                      : 0;
  return std::clamp(std::max(bytes_in_flight / strip_bytes, banded_distance),
                    tuning_.min_prefetch_distance, kMaxPrefetchDistance);
}

bool Planner::CanPrefetchAlternateLines() const {
  return kernels_.can_prefetch_alternate_lines && tuning_.prefetches_alternate_lines;
}

// Whether kAlternateLines is available, and `width` columns of the operand fit in L3 beside the
// matrix or the output.
bool Planner::FitsInL3ForAlternateLines(int64_t width) const {
  const int64_t streamed_bytes = std::max(matrix_bytes_, stats_.row_count * row_bytes_);
  return CanPrefetchAlternateLines() && stats_.reduction == Reduction::kSum &&
         !ExceedsL3(GetOperandBytes(width) + streamed_bytes);
}

void Planner::SelectAlternateLinePrefetch(Plan& plan) const {
  const int64_t width = plan.IsPacked() ? plan.strip_width : stats_.width;
  if (!FitsInL3ForAlternateLines(width)) return;
  const int64_t strip_bytes = std::min(plan.strip_width, width) * element_bytes_;
  const bool is_single_line = strip_bytes <= kCacheLineBytes;
  if (is_single_line && stats_.nnz >= tuning_.min_row_length_for_grouping * stats_.row_count) {
    return;
  }
  // The mode is cheap enough to also hide the latency of L2.
  const bool misses_l1 =
      strip_bytes > tuning_.max_strip_lines_without_l1_prefetch * kCacheLineBytes &&
      GetOperandBytes(width) >= GetL2Multiple(tuning_.min_operand_for_l1_prefetch_l2) &&
      !stats_.has_column_locality;
  if (plan.prefetch == PrefetchMode::kNone && !misses_l1) return;
  SetPrefetch(PrefetchMode::kAlternateLines,
              is_single_line ? tuning_.alternate_lines_single_line_distance
                             : tuning_.alternate_lines_distance,
              plan);
}

// For a plan whose kernel accesses the values through their indices.
void Planner::SelectInKernelValuesPrefetch(Plan& plan) const {
  const bool misses_cache =
      plan.prefetch != PrefetchMode::kNone ||
      (!stats_.has_column_locality &&
       GetOperandBytes(stats_.width) > GetL2Multiple(tuning_.min_operand_for_fused_prefetch_l2));
  if (!CanPrefetchAlternateLines() || !misses_cache) return;
  // With the short vectors of these kernels an entry takes long, so a short distance suffices.
  if (row_bytes_ > kCacheLineBytes) {
    SetPrefetch(PrefetchMode::kAllLines, tuning_.alternate_lines_distance, plan);
  } else if (FitsInL3ForAlternateLines(stats_.width)) {
    SetPrefetch(PrefetchMode::kAlternateLines, tuning_.alternate_lines_distance, plan);
  }
}

}  // namespace jaxops::cpu
