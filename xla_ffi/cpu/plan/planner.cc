#include "xla_ffi/cpu/plan/planner.h"

#include <algorithm>
#include <bit>

#include "xla_ffi/cpu/plan/partition.h"
#include "xla_ffi/cpu/runtime/memory.h"

namespace jaxops::cpu {

Planner::Planner(const ProblemStats& stats, const Machine& machine, const Kernels& kernels)
    : stats_(stats),
      machine_(machine),
      tuning_(machine.tuning),
      kernels_(kernels),
      element_bytes_(GetByteWidth(stats.dtype)),
      vector_bytes_(kernels.lanes * element_bytes_),
      row_bytes_(stats.width * element_bytes_),
      value_bytes_(stats.nnz * element_bytes_),
      matrix_bytes_(value_bytes_ + stats.nnz * sizeof(int32_t)),
      reuse_(stats.nnz / std::max<int64_t>(stats.column_count, 1)) {}

// As few strips as `max_vectors` allows, of nearly equal width. If there are several, each has
// whole cache lines of sums where possible, since a shared line would be loaded for both.
int64_t Planner::SelectStripWidth(int64_t max_vectors) const {
  const int64_t max_width = max_vectors * kernels_.lanes;
  const int64_t line_width = kCacheLineBytes / GetByteWidth(GetAccumulationDType(stats_.dtype));
  const int64_t unit =
      stats_.width > max_width && max_width >= line_width ? line_width : kernels_.lanes;
  const int64_t unit_count = CeilDiv(stats_.width, unit);
  return CeilDiv(unit_count, CeilDiv(unit_count, max_width / unit)) * unit;
}

Plan Planner::PlanUnpacked(int64_t max_vectors) const {
  Plan plan{.strip_width = SelectStripWidth(max_vectors)};
  // A value index adds one random access to each entry.
  const int64_t access_count = CeilDiv(stats_.width, kernels_.lanes) + stats_.has_value_indices;
  plan.cost = GetTraversalCost(stats_.row_count, stats_.nnz) * access_count;
  plan.chunk_count = CountChunks(plan.cost);
  SetPrefetch(PrefetchMode::kAllLines, SelectPrefetchDistance(stats_.width, plan.strip_width),
              plan);
  return plan;
}

// Each panel would otherwise gather the values again.
void Planner::SelectPregather(Plan& plan) const {
  if (stats_.has_value_indices && plan.IsPacked() && plan.strip_width < stats_.width) {
    plan.value_access = ValueAccess::kPregathered;
  }
}

Plan Planner::PlanSpmm() const {
  const int64_t max_vectors = stats_.has_inodes                     ? kernels_.max_inode_vectors
                              : stats_.reduction == Reduction::kSum ? kernels_.max_vectors
                                                                    : kMaxMinMaxVectors;
  Plan plan = PlanUnpacked(max_vectors);
  plan.has_inodes = stats_.has_inodes;
  plan.has_fast_gathers = machine_.has_fast_gathers;
  plan.is_streamed = ExceedsL3(matrix_bytes_);
  int64_t panel_vectors = std::min(SelectPanelVectors(), max_vectors);
  if (stats_.has_inodes) panel_vectors = SelectInodePanelVectors(panel_vectors);
  if (panel_vectors > 0) SetPanels(Packing::kConcurrentPanels, panel_vectors, plan);
  SelectPregather(plan);
  if (!stats_.has_inodes) SelectAlternateLinePrefetch(plan);
  return plan;
}

Plan Planner::PlanSddmm() const {
  Plan plan = PlanUnpacked(kernels_.max_vectors);
  plan.cost += GetTraversalCost(stats_.row_count, stats_.nnz);  // The horizontal sums.
  SelectSddmmPanels(plan);
  return plan;
}

bool Planner::ShouldFuse() const {
  return row_bytes_ >= kCacheLineBytes || stats_.has_column_locality ||
         value_bytes_ < GetL2Multiple(tuning_.min_values_for_two_passes_l2);
}

Plan Planner::PlanFused() const {
  // Gathering and scattering in the driver cost more than indirect accesses in one strip, and less
  // than in two.
  const bool indexes_values =
      stats_.has_value_indices && stats_.width <= kernels_.max_vectors * kernels_.lanes;
  Plan plan = PlanUnpacked(indexes_values ? kernels_.max_vectors : kMaxFusedVectors);
  plan.cost *= 2;
  if (indexes_values) {
    const bool is_aliased = value_bytes_ > GetL2Multiple(tuning_.min_values_for_aliasing_l2);
    plan.value_access = is_aliased ? ValueAccess::kInKernelAliased : ValueAccess::kInKernel;
    SelectInKernelValuesPrefetch(plan);
  } else {
    SelectSddmmPanels(plan);
    SelectPregather(plan);
  }
  return plan;
}

// The number of partial results fixes the order of the sums, so it cannot follow the thread count.
// A problem that is too large for few of them, with an output too large for many, is gathered.
std::optional<Plan> Planner::PlanPartialResults(int64_t entries_per_line) const {
  if (stats_.nnz < tuning_.min_column_length_for_scatter * stats_.row_count) return std::nullopt;
  Plan plan = PlanUnpacked(kernels_.max_vectors);
  const int64_t line_count = CeilDiv(GetOperandBytes(stats_.width), kCacheLineBytes);
  // The first partial result is the output. With this many more, scattering saves nothing.
  const int64_t break_even_count = stats_.nnz / entries_per_line / std::max<int64_t>(line_count, 1);
  const int64_t cheap_count =
      std::bit_floor<uint64_t>(1 + break_even_count * tuning_.preferred_partial_overhead);
  const int64_t required_count =
      std::bit_ceil<uint64_t>(CeilDiv(stats_.nnz, tuning_.max_entries_per_partial));
  const int64_t useful_count =
      std::bit_floor<uint64_t>(CountWorkers(kNever, stats_.row_count, plan.cost));
  plan.chunk_count =
      std::min(std::max({tuning_.min_partial_count, cheap_count, required_count}), useful_count);
  const double max_overhead =
      plan.chunk_count > tuning_.min_partial_count ? tuning_.max_partial_overhead : 1;
  if (plan.chunk_count - 1 > break_even_count * max_overhead) return std::nullopt;
  return plan;
}

std::optional<Plan> Planner::PlanScatter() const {
  const bool is_gather_cheap =
      value_bytes_ <= GetL2Multiple(tuning_.max_cheap_gather_l2) || stats_.has_column_locality;
  const int64_t max_row_bytes =
      is_gather_cheap ? tuning_.max_scatter_bytes_for_cheap_gather : kMaxScatterBytes;
  if (row_bytes_ > max_row_bytes) return std::nullopt;
  return PlanPartialResults(tuning_.entries_per_partial_line);
}

std::optional<Plan> Planner::PlanFusedScatter() const {
  const bool is_cached =
      stats_.has_column_locality ||
      GetOperandBytes(stats_.width) <= GetL2Multiple(tuning_.max_output_for_fused_scatter_l2);
  if (row_bytes_ > kMaxScatterBytes || !is_cached) return std::nullopt;
  return PlanPartialResults(tuning_.entries_per_fused_partial_line);
}

}  // namespace jaxops::cpu
