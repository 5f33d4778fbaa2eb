// Selects the plan of a product. It is a pure function of the problem's statistics, the processor
// model and the instruction set, so results do not depend on the number of cores or threads.
#pragma once

#include <cstdint>
#include <optional>

#include "xla_ffi/common/problem.h"
#include "xla_ffi/cpu/plan/machine.h"
#include "xla_ffi/cpu/plan/pattern_stats.h"
#include "xla_ffi/cpu/plan/plan.h"
#include "xla_ffi/cpu/runtime/isa.h"

namespace jaxops::cpu {

// The sizes and flags of the compressed index refer to the one that is traversed.
struct ProblemStats {
  int64_t row_count;
  int64_t column_count;
  int64_t nnz;
  int64_t width;
  DType dtype;
  bool has_value_indices = false;
  bool has_column_locality = false;
  bool has_inodes = false;  // Only for a sum, in a dtype that has Kernels::spmm_inodes.
  bool column_major = false;
  Reduction reduction = Reduction::kSum;
};

class Planner {
 public:
  // `kernels` are those of `stats.dtype`.
  Planner(const ProblemStats& stats, const Machine& machine, const Kernels& kernels);

  Plan PlanSpmm() const;
  Plan PlanSddmm() const;

  // Whether one pass is faster than an SpMM and an SDDMM in the order of the values.
  bool ShouldFuse() const;
  // For SpMM and SDDMM in one pass.
  Plan PlanFused() const;

  // For statistics of the index by column. They return std::nullopt if gathering is faster.
  std::optional<Plan> PlanScatter() const;
  std::optional<Plan> PlanFusedScatter() const;

 private:
  double GetL2Multiple(double factor) const { return factor * machine_.l2_bytes; }
  double GetL3Multiple(double factor) const { return factor * machine_.l3_bytes; }
  bool ExceedsL3(int64_t bytes) const { return bytes > machine_.l3_bytes; }

  // The size of `width` columns of the dense operand.
  int64_t GetOperandBytes(int64_t width) const {
    return stats_.column_count * width * element_bytes_;
  }

  // planner.cc
  int64_t SelectStripWidth(int64_t max_vectors) const;

  Plan PlanUnpacked(int64_t max_vectors) const;
  void SelectPregather(Plan& plan) const;
  std::optional<Plan> PlanPartialResults(int64_t entries_per_line) const;

  // planner_packing.cc
  int64_t SelectPanelVectors() const;
  int64_t SelectInodePanelVectors(int64_t vector_count) const;
  bool ShouldPackToAlign() const;
  void SetPanels(Packing packing, int64_t vector_count, Plan& plan) const;
  void SelectSddmmPanels(Plan& plan) const;

  // planner_prefetch.cc

  bool CanPrefetchAlternateLines() const;
  bool FitsInL3ForAlternateLines(int64_t width) const;
  int64_t SelectPrefetchDistance(int64_t width, int64_t strip_width) const;
  void SelectAlternateLinePrefetch(Plan& plan) const;

  void SelectInKernelValuesPrefetch(Plan& plan) const;
  static void SetPrefetch(PrefetchMode mode, int64_t distance, Plan& plan);

  const ProblemStats stats_;
  const Machine& machine_;
  const Tuning& tuning_;
  const Kernels& kernels_;
  const int64_t element_bytes_;
  const int64_t vector_bytes_;  // The operand's bytes that fill one accumulator vector.
  const int64_t row_bytes_;     // Of the dense operand.
  const int64_t value_bytes_;   // Of all entries.
  const int64_t matrix_bytes_;  // The values and their 32-bit columns.
  const int64_t reuse_;         // As tuning.h defines it.
};

// `index` must have valid indptr ends, here and below.
template <class Index>
ProblemStats ComputeStats(const CompressedIndex<Index>& index, int64_t width, DType dtype) {
  return {index.row_count,
          index.column_count,
          index.nnz(),
          width,
          dtype,
          index.value_indices != nullptr,
          HasColumnLocality(index)};
}

template <class Index>
Planner MakePlanner(const CompressedIndex<Index>& index, int64_t width, DType dtype) {
  return {ComputeStats(index, width, dtype), GetMachine(), GetKernels(dtype)};
}

template <class Index>
Planner MakePlanner(const SpmmProblem<Index>& problem) {
  const Kernels& kernels = GetKernels(problem.dtype);
  ProblemStats stats = ComputeStats(problem.csr_index, problem.width, problem.dtype);
  stats.has_inodes =
      problem.reduction == Reduction::kSum && kernels.spmm_inodes && HasInodes(problem.csr_index);
  stats.column_major = problem.column_major;
  stats.reduction = problem.reduction;
  return {stats, GetMachine(), kernels};
}

}  // namespace jaxops::cpu
