// Every threshold of the planner, for each processor family.
//
// `reuse` is nnz / column_count: the mean number of entries that read one row of the dense operand.
// A field that ends in `_l2` or `_l3` is a size, as a multiple of that cache's. One that ends in
// `_lines` counts cache lines.
#pragma once

#include <cstdint>
#include <limits>

namespace jaxops::cpu {

// As a minimum, it disables a rule.
inline constexpr int64_t kNever = std::numeric_limits<int64_t>::max();

struct Tuning {
  // Panel widths.
  int64_t min_panel_lines = 2;  // Each panel rereads the indices, which this width amortizes.
  int64_t blocking_panel_vectors = 4;  // Enough to saturate the FMA units.
  double max_panel_l2 = 1.75;  // May exceed 1, since dense rows are not accessed equally often.

  // Packing, so that a panel of the minimum width mostly stays in L1.
  int64_t min_reuse_for_l1_blocking = 48;
  int64_t min_panels_for_l1_blocking = 3;
  double max_panel_for_l1_blocking_l2 = 0.25;

  // Packing, so that a panel fits in L3 where the operand does not.
  int64_t min_row_lines_for_l3_blocking = 3;
  int64_t min_reuse_for_l3_blocking = 12;
  double min_operand_for_l3_blocking_l3 = 2;
  double max_panel_per_row_line_l3 = 0.4;  // The wider the operand, the less of a panel must fit.

  // Packing of rows that fill a whole strip. Their strips map to few cache sets if unpacked.
  int64_t min_reuse_for_wide_rows = 24;

  // Packing of rows whose loads would split cache lines, into panels of at least this width.
  int64_t min_reuse_for_split_lines = 48;
  int64_t min_vectors_for_split_lines = 3;

  // Packing of an operand in L3 only to align its rows, beside PrefetchMode::kAlternateLines.
  int64_t min_reuse_for_alignment = 48;

  // Packing for i-nodes whose strips are just `min_panel_lines` wide, as with 16 registers.
  int64_t min_row_lines_for_inode_panels = 16;
  double min_operand_for_inode_panels_l3 = 2.0 / 3;

  // Packing for SDDMM, alone or fused. Each panel adds a horizontal sum per entry.
  int64_t max_unpacked_sddmm_panels = 3;
  int64_t min_reuse_for_sddmm_panels = 24;

  // A thread packs a private copy of a panel if its own entries have this reuse.
  int64_t min_reuse_for_thread_local_panels = 8;

  // The largest operand whose cache misses out-of-order execution overlaps without prefetching.
  double max_unprefetched_single_line_l2 = 2;  // Each entry reads one cache line.
  double max_unprefetched_l2 = 1;

  // A banded pattern misses only on the first access to a dense row. It is prefetched only from
  // main memory, and only if its dense rows are wide or its reuse is low.
  int64_t min_row_lines_for_banded_prefetch = 8;
  int64_t min_reuse_for_no_banded_prefetch = 16;
  int64_t banded_prefetch_rows = 2;  // Each of several strips prefetches this many rows ahead.

  // Prefetch distances, in entries, or as the bytes in flight.
  int64_t single_line_prefetch_distance = 48;
  int64_t min_prefetch_distance = 8;
  int64_t max_l3_prefetch_distance = 24;
  int64_t l3_prefetch_bytes = 6 << 10;
  int64_t memory_prefetch_bytes = 6 << 10;
  int64_t memory_prefetch_bytes_avx512 = 16 << 10;

  // PrefetchMode::kAlternateLines, for kernels that implement it, if all data fits in L3.
  bool prefetches_alternate_lines = true;
  int64_t alternate_lines_distance = 16;
  int64_t alternate_lines_single_line_distance = 32;
  int64_t min_row_length_for_grouping = 40;  // Of one-line strips, which that mode cannot group.
  int64_t max_strip_lines_without_l1_prefetch = 2;
  double min_operand_for_l1_prefetch_l2 = 0.25;

  // Scattering by column instead of gathering values that are stored by column.
  int64_t min_column_length_for_scatter = 6;
  // Longer rows would accumulate too much rounding error, since their terms are added one by one.
  int64_t max_row_length_for_scatter = 32768;
  // Gathering is cheap for few values, and for a banded pattern. The limit on the size of a dense
  // row is then lower than kMaxScatterBytes.
  double max_cheap_gather_l2 = 0.25;
  int64_t max_scatter_bytes_for_cheap_gather = 8;
  // A fused scatter accesses two dense arrays for each entry, which must both stay in cache.
  double max_output_for_fused_scatter_l2 = 1;

  // Partial results of a scatter. Zeroing and adding one cache line of a partial result costs as
  // much as scattering saves on this many entries.
  int64_t entries_per_partial_line = 5;
  int64_t entries_per_fused_partial_line = 24;
  // Partial results are the unit of parallelism, so a larger problem has more of them. Their count
  // is raised while they cost a small fraction of the saving, and as far as the limit on their
  // entries requires. If that costs too large a fraction, the values are gathered instead.
  int64_t min_partial_count = 2;
  int64_t max_entries_per_partial = 4 << 20;
  double preferred_partial_overhead = 0.125;
  double max_partial_overhead = 0.5;

  // A separate SDDMM accesses the values sequentially. For dense rows below one cache line, that
  // saves more than fusing does, unless the values are few or the pattern is banded.
  double min_values_for_two_passes_l2 = 4;

  // ValueAccess::kInKernelAliased saves a cache miss for each entry, if the values are this large.
  double min_values_for_aliasing_l2 = 0.5;

  // Where kAlternateLines is available, an in-kernel value access prefetches an operand this large.
  double min_operand_for_fused_prefetch_l2 = 0.5;
};

// For AMD, and for every other processor that is not Intel's.
inline constexpr Tuning kDefaultTuning = {};

// A core's L3 bandwidth is a small fraction of its L2 bandwidth, and prefetching cannot raise it.
inline constexpr Tuning kIntelTuning = {
    .max_panel_l2 = 1,
    .min_reuse_for_l1_blocking = kNever,
    .max_unprefetched_single_line_l2 = 3,
    .max_unprefetched_l2 = 3,
    .min_row_lines_for_banded_prefetch = kNever,
    .min_reuse_for_no_banded_prefetch = 4,
    .banded_prefetch_rows = 0,
    .max_l3_prefetch_distance = 48,
    .l3_prefetch_bytes = 3 << 10,
    .memory_prefetch_bytes = 3 << 10,
    .memory_prefetch_bytes_avx512 = 3 << 10,
    .prefetches_alternate_lines = false,
};

}  // namespace jaxops::cpu
