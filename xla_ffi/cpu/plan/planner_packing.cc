// The planner's rules for packing the dense operand. tuning.h gives the reason for each.
#include <algorithm>

#include "xla_ffi/cpu/plan/partition.h"
#include "xla_ffi/cpu/plan/planner.h"
#include "xla_ffi/cpu/runtime/memory.h"

namespace jaxops::cpu {

// Returns the width of a panel in vectors, or 0 to leave the operand unpacked.
int64_t Planner::SelectPanelVectors() const {
  const int64_t column_count = std::max<int64_t>(stats_.column_count, 1);
  const int64_t row_vectors = CeilDiv(stats_.width, kernels_.lanes);
  const int64_t min_vectors =
      std::min(tuning_.min_panel_lines * kCacheLineBytes / vector_bytes_, kernels_.max_vectors);
  const int64_t max_cached_vectors = std::min<int64_t>(
      GetL2Multiple(tuning_.max_panel_l2) / (column_count * vector_bytes_), kernels_.max_vectors);
  const int64_t blocking_vectors =
      std::max(min_vectors, std::min(max_cached_vectors, tuning_.blocking_panel_vectors));
  if (stats_.column_major) return blocking_vectors;
  if (row_vectors <= kernels_.max_vectors && FitsInL3ForAlternateLines(stats_.width)) {
    return ShouldPackToAlign() ? row_vectors : 0;
  }

  const int64_t min_panel_bytes = column_count * min_vectors * vector_bytes_;
  const int64_t row_lines = CeilDiv(row_vectors * vector_bytes_, kCacheLineBytes);
  const int64_t operand_bytes = column_count * row_lines * kCacheLineBytes;
  const bool fits_in_l2 = max_cached_vectors >= min_vectors;
  if (reuse_ >= tuning_.min_reuse_for_l1_blocking &&
      row_vectors >= tuning_.min_panels_for_l1_blocking * min_vectors &&
      min_panel_bytes <= GetL2Multiple(tuning_.max_panel_for_l1_blocking_l2)) {
    return min_vectors;
  }
  if (reuse_ >= tuning_.min_reuse_for_l3_blocking && !stats_.has_column_locality &&
      row_lines >= tuning_.min_row_lines_for_l3_blocking &&
      operand_bytes > GetL3Multiple(tuning_.min_operand_for_l3_blocking_l3) &&
      min_panel_bytes <= GetL3Multiple(tuning_.max_panel_per_row_line_l3 * row_lines)) {
    return min_vectors;
  }
  if (reuse_ >= tuning_.min_reuse_for_wide_rows && row_vectors >= kernels_.max_vectors &&
      !ExceedsL3(min_panel_bytes) && (!stats_.has_column_locality || fits_in_l2)) {
    return blocking_vectors;
  }
  // If a vector is a whole cache line, every load from an unaligned row reads two.
  const bool splits_cache_lines =
      row_vectors > 1 && stats_.width % kernels_.lanes != 0 && vector_bytes_ >= kCacheLineBytes;
  if (reuse_ >= tuning_.min_reuse_for_split_lines && splits_cache_lines && fits_in_l2 &&
      max_cached_vectors >= std::min(row_vectors, tuning_.min_vectors_for_split_lines)) {
    return max_cached_vectors;
  }
  return 0;
}

// The whole operand must fit in a thread-local panel, which is one huge page.
bool Planner::ShouldPackToAlign() const {
  const int64_t padded_row_bytes = CeilDiv(stats_.width, kernels_.lanes) * vector_bytes_;
  return !stats_.has_inodes && reuse_ >= tuning_.min_reuse_for_alignment &&
         padded_row_bytes != row_bytes_ && padded_row_bytes > kCacheLineBytes &&
         padded_row_bytes % kCacheLineBytes == 0 &&
         stats_.column_count * padded_row_bytes <= kHugePageBytes;
}

// Adjusts `vector_count`, the choice of SelectPanelVectors, for i-nodes. They load few dense rows,
// so they gain from a single aligned panel but not from cache blocking.
int64_t Planner::SelectInodePanelVectors(int64_t vector_count) const {
  if (stats_.column_major || vector_count * kernels_.lanes >= stats_.width) return vector_count;
  const bool should_pack =
      kernels_.max_inode_vectors * vector_bytes_ == tuning_.min_panel_lines * kCacheLineBytes &&
      reuse_ >= tuning_.min_reuse_for_wide_rows &&
      row_bytes_ / kCacheLineBytes >= tuning_.min_row_lines_for_inode_panels &&
      GetOperandBytes(stats_.width) > GetL3Multiple(tuning_.min_operand_for_inode_panels_l3);
  return should_pack ? kernels_.max_inode_vectors : 0;
}

void Planner::SelectSddmmPanels(Plan& plan) const {
  const int64_t vector_count = std::min<int64_t>(kMaxFusedVectors, kernels_.max_vectors);
  const int64_t panel_width = vector_count * kernels_.lanes;
  if (CeilDiv(stats_.width, panel_width) <= tuning_.max_unpacked_sddmm_panels ||
      ExceedsL3(GetOperandBytes(panel_width))) {
    return;
  }
  const bool needs_l3_blocking =
      GetOperandBytes(stats_.width) > GetL3Multiple(tuning_.min_operand_for_l3_blocking_l3) &&
      !stats_.has_column_locality;
  if (reuse_ >= (needs_l3_blocking ? tuning_.min_reuse_for_l3_blocking
                                   : tuning_.min_reuse_for_sddmm_panels)) {
    SetPanels(Packing::kSerialPanels, vector_count, plan);
  }
}

void Planner::SetPanels(Packing packing, int64_t vector_count, Plan& plan) const {
  plan.packing = packing;
  plan.strip_width = SelectStripWidth(vector_count);
  const int64_t panel_count = CeilDiv(stats_.width, plan.strip_width);
  const int64_t panel_width = stats_.width < kernels_.lanes ? stats_.width : plan.strip_width;
  SetPrefetch(PrefetchMode::kAllLines, SelectPrefetchDistance(panel_width, panel_width), plan);
  plan.chunk_count = CountChunks(plan.cost / panel_count);
}

}  // namespace jaxops::cpu
