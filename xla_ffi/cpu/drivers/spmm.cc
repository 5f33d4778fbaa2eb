// The SpMM driver. A task is one chunk of rows times one panel of columns. It stages its entries
// one block at a time, and runs the kernel on each strip of the panel.
#include <algorithm>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <utility>

#include "xla_ffi/cpu/drivers/long_row.h"
#include "xla_ffi/cpu/drivers/panels.h"
#include "xla_ffi/cpu/drivers/sddmm_accumulator.h"
#include "xla_ffi/cpu/drivers/spmm_scatter.h"
#include "xla_ffi/cpu/drivers/staging.h"
#include "xla_ffi/cpu/operations.h"
#include "xla_ffi/cpu/plan/partition.h"
#include "xla_ffi/cpu/plan/planner.h"
#include "xla_ffi/cpu/runtime/isa.h"
#include "xla_ffi/cpu/runtime/memory.h"

namespace jaxops::cpu {
namespace {

// The size of the buffer for sums that still need the epilogue. It fits in L1.
constexpr int64_t kTileBytes = 16 * kMaxStripBytes;

struct Staging {
  IndexStaging indices;
  alignas(kCacheLineBytes) std::byte gathered[kMaxBlockEntries * kMaxElementBytes];
  alignas(kCacheLineBytes) std::byte widened[kMaxBlockEntries * sizeof(float)];
  alignas(kCacheLineBytes) std::byte tile[kTileBytes];
  alignas(kCacheLineBytes) std::byte rounded[kTileBytes / 2];
  int32_t arg_indices[kMaxStripBytes / sizeof(int32_t)];
};

template <class Index>
class SpmmDriver {
 public:
  // Also solves `sddmm`, unless it is null.
  SpmmDriver(const SpmmProblem<Index>& problem, const SddmmProblem<Index>* sddmm, const Plan& plan)
      : problem_(problem),
        sddmm_(sddmm),
        index_(problem.csr_index),
        plan_(plan),
        kernels_(GetKernels(problem.dtype)),
        element_bytes_(GetByteWidth(problem.dtype)),
        sum_bytes_(GetByteWidth(GetAccumulationDType(problem.dtype))),
        values_(problem.values) {}

  bool Run(const Executor& executor) {
    if (plan_.value_access == ValueAccess::kInKernelAliased) CopyValuesToSddmmOutput(executor);
    if (sddmm_ && !ZeroSlotsFrom(index_, index_.nnz(), problem_.dtype, sddmm_->out)) return false;
    if (plan_.value_access == ValueAccess::kPregathered && !GatherAllValues(executor)) return false;

    const Panels<Index> panels(problem_, plan_, executor);
    if (sddmm_ && !plan_.IndexesValuesInKernel()) {
      sddmm_accumulator_.emplace(*sddmm_, panels.count());
    }
    if (!panels.ForEachTask(std::bind_front(&SpmmDriver::ProcessChunk, this))) return false;
    StoreSplitRows();
    return true;
  }

 private:
  void CopyValuesToSddmmOutput(const Executor& executor) {
    constexpr int64_t kBytesPerTask = 64 << 10;
    const int64_t bytes = index_.capacity * element_bytes_;
    ParallelFor(
        executor, CeilDiv(bytes, kBytesPerTask), bytes / kCopyBytesPerCostUnit, [&](int64_t task) {
          const int64_t first = task * kBytesPerTask;
          std::copy_n(values_ + first, std::min(kBytesPerTask, bytes - first), sddmm_->out + first);
          return true;
        });
    values_ = sddmm_->out;
  }

  bool GatherAllValues(const Executor& executor) {
    const int64_t nnz = index_.nnz();
    gathered_ = Scratch(nnz * element_bytes_);
    const bool is_valid =
        ParallelFor(executor, CeilDiv(nnz, kMaxBlockEntries), nnz, [&](int64_t block) {
          const int64_t first = block * kMaxBlockEntries;
          return GatherValues(index_, first, std::min(kMaxBlockEntries, nnz - first),
                              problem_.dtype, values_, gathered_.get() + first * element_bytes_);
        });
    values_ = gathered_.get();
    index_.value_indices = nullptr;
    return is_valid;
  }

  bool ProcessChunk(const Chunk& chunk, const Panel& panel) {
    Staging& staging = GetThreadLocalBuffer<Staging>();
    const int64_t strip_bytes = std::min(plan_.strip_width, panel.width) * sum_bytes_;
    const int64_t max_rows =
        WritesOutputDirectly() ? kMaxBlockRows : std::min(kMaxBlockRows, kTileBytes / strip_bytes);
    std::optional<LongRowAccumulator> long_row;
    return ForEachBlock(index_, chunk, max_rows, [&](const Block& block) {
      if (!block.is_row_segment) return ProcessBlock(block, panel, staging, nullptr);
      if (!long_row) long_row.emplace(problem_.dtype, problem_.reduction, panel.width);
      if (!ProcessBlock(block, panel, staging, &*long_row)) return false;
      const int64_t end = block.first_entry + block.entry_count;
      if (end == std::min<int64_t>(index_.indptr[block.first_row + 1], chunk.end.entry)) {
        EndLongRow(chunk, block.first_row, panel.first, *std::exchange(long_row, {}));
      }
      return true;
    });
  }

  bool WritesOutputDirectly() const {
    return !problem_.alpha && !problem_.column_major &&
           GetByteWidth(problem_.out_dtype) == sum_bytes_;
  }

  Rows GetOutputRows(int64_t major, int64_t minor, int64_t length) const {
    const int64_t bytes = GetByteWidth(problem_.out_dtype);
    return {problem_.out + (major * length + minor) * bytes, length * bytes};
  }

  void ApplyEpilogue(ConstRows sums, int64_t row, int64_t column, int64_t row_count,
                     int64_t width) const {
    const Kernels& kernels = GetKernels(problem_.out_dtype);
    if (!problem_.column_major) {
      const Scaling scaling{problem_.alpha, problem_.beta};
      return kernels.apply_epilogue(sums, GetOutputRows(row, column, problem_.width), row_count,
                                    width, scaling);
    }
    if (GetByteWidth(problem_.out_dtype) != sum_bytes_) {
      const Rows rounded{GetThreadLocalBuffer<Staging>().rounded,
                         width * GetByteWidth(problem_.out_dtype)};
      kernels.apply_epilogue(sums, rounded, row_count, width, {});
      sums = {rounded.data, rounded.stride};
    }
    kernels.swap_axes(sums, GetOutputRows(column, row, index_.row_count), row_count, width);
  }

  // Returns the block's values in entry order and in the accumulation dtype, or null on an invalid
  // value index.
  const std::byte* StageValues(const Block& block, Staging& staging) const {
    const std::byte* values = values_ + block.first_entry * element_bytes_;
    if (index_.value_indices) {
      if (!GatherValues(index_, block.first_entry, block.entry_count, problem_.dtype, values_,
                        staging.gathered)) {
        return nullptr;
      }
      values = staging.gathered;
    }
    if (element_bytes_ == sum_bytes_) return values;
    kernels_.widen(values, staging.widened, block.entry_count);
    return staging.widened;
  }

  // Writes the block's results or, for a segment of a long row, adds them to `long_row`.
  bool ProcessBlock(const Block& block, const Panel& panel, Staging& staging,
                    LongRowAccumulator* long_row) const {
    const std::byte* values = plan_.IndexesValuesInKernel() ? values_ : StageValues(block, staging);
    if (!values && block.entry_count > 0) return false;
    Strip strip = StageIndices(index_, block, plan_.prefetch_distance, staging.indices);
    strip.is_packed = plan_.IsPacked();
    strip.prefetches_alternate_lines = plan_.prefetch == PrefetchMode::kAlternateLines;
    strip.is_streamed = plan_.is_streamed;
    strip.has_fast_gathers = plan_.has_fast_gathers;
    const bool writes_directly = !long_row && WritesOutputDirectly();

    for (int64_t offset = 0; offset < panel.width; offset += plan_.strip_width) {
      const int64_t column = panel.first + offset;
      const int64_t width = std::min(plan_.strip_width, panel.width - offset);
      strip.dense = {panel.dense.data + offset * element_bytes_, panel.dense.stride};
      strip.width = width;
      const Rows sums = writes_directly ? GetOutputRows(block.first_row, column, problem_.width)
                                        : Rows{staging.tile, width * sum_bytes_};
      if (plan_.IndexesValuesInKernel()) {
        const int32_t* const value_indices = StageValueIndices(index_, block, staging.indices);
        kernels_.spmm_sddmm_indexed(strip, {value_indices, index_.capacity, values, sddmm_->out},
                                    sums, GetLeftStrip(*sddmm_, block, column));
      } else if (sddmm_accumulator_) {
        const auto run_fused_kernel = [&](ConstRows left, std::byte* dots) {
          kernels_.spmm_sddmm(strip, values, sums, left, dots);
        };
        if (!sddmm_accumulator_->AddStrip(block, column, width, run_fused_kernel)) return false;
      } else if (problem_.reduction != Reduction::kSum) {
        int32_t* const arg_indices =
            long_row ? staging.arg_indices : GetArgIndices(block.first_row, column);
        const int64_t stride = problem_.width * sizeof(int32_t);
        kernels_.spmm_minmax(strip, values, sums,
                             {problem_.reduction == Reduction::kMax,
                              block.first_entry,
                              {reinterpret_cast<std::byte*>(arg_indices), stride}});
      } else {
        (plan_.has_inodes ? kernels_.spmm_inodes : kernels_.spmm)(strip, values, sums);
      }
      if (long_row) {
        long_row->Combine(sums.data, staging.arg_indices, offset, width);
      } else if (!writes_directly) {
        ApplyEpilogue({sums.data, sums.stride}, block.first_row, column, block.row_count, width);
      }
    }
    return true;
  }

  int32_t* GetArgIndices(int64_t row, int64_t column) const {
    return problem_.arg_indices ? problem_.arg_indices + row * problem_.width + column : nullptr;
  }

  void StoreLongRow(int64_t row, int64_t column, const LongRowAccumulator& total) const {
    ApplyEpilogue({total.sums(), 0}, row, column, 1, total.width());
    if (problem_.arg_indices) std::ranges::copy(total.arg_indices(), GetArgIndices(row, column));
  }

  void EndLongRow(const Chunk& chunk, int64_t row, int64_t column, LongRowAccumulator partial) {
    if (chunk.begin.entry <= index_.indptr[row] && index_.indptr[row + 1] <= chunk.end.entry) {
      return StoreLongRow(row, column, partial);
    }
    const std::scoped_lock lock(split_rows_mutex_);
    split_rows_[{row, column}].emplace(chunk.begin.entry, std::move(partial));
  }

  void StoreSplitRows() const {
    for (const auto& [key, partials] : split_rows_) {
      LongRowAccumulator total(problem_.dtype, problem_.reduction,
                               partials.begin()->second.width());
      for (const auto& [entry, partial] : partials) total.Combine(partial);
      StoreLongRow(key.first, key.second, total);
    }
  }

  const SpmmProblem<Index>& problem_;
  const SddmmProblem<Index>* const sddmm_;
  CompressedIndex<Index> index_;
  const Plan plan_;
  const Kernels& kernels_;
  const int64_t element_bytes_;
  const int64_t sum_bytes_;
  const std::byte* values_;
  Scratch gathered_;
  std::optional<SddmmAccumulator<Index>> sddmm_accumulator_;

  // The partial results of rows that span chunks, keyed by (row, first column) and then by first
  // entry, so that they are combined in the same order whichever task finishes first.
  std::map<std::pair<int64_t, int64_t>, std::map<int64_t, LongRowAccumulator>> split_rows_;
  std::mutex split_rows_mutex_;
};

}  // namespace

template <class Index>
bool Spmm(const SpmmProblem<Index>& problem, const Executor& executor) {
  if (problem.csr_index.row_count == 0 || problem.width == 0) return true;
  if (!HasValidIndptrEnds(problem.csr_index)) return false;
  if (const auto plan = TryPlanScatter(problem, &Planner::PlanScatter)) {
    return SpmmScatterAnyLayout(problem, *plan, executor);
  }
  return SpmmDriver<Index>(problem, nullptr, MakePlanner(problem).PlanSpmm()).Run(executor);
}

template <class Index>
bool SpmmAndSddmm(const SpmmProblem<Index>& spmm, const SddmmProblem<Index>& sddmm,
                  const Executor& executor) {
  const CompressedIndex<Index>& index = spmm.csr_index;
  const CompressedIndex<Index>& csc_index = spmm.csc_index;
  const bool can_fuse = index.row_count > 0 && spmm.width > 0 && index.capacity <= kMaxDimension &&
                        GetKernels(spmm.dtype).spmm_sddmm && HasValidIndptrEnds(index);
  if (can_fuse) {
    if (const auto plan = TryPlanScatter(spmm, &Planner::PlanFusedScatter)) {
      return ZeroSlotsFrom(csc_index, csc_index.nnz(), spmm.dtype, sddmm.out) &&
             SpmmScatter(spmm, *plan, executor, &sddmm);
    }
    const Planner planner = MakePlanner(index, spmm.width, spmm.dtype);
    if (!csc_index.indptr || planner.ShouldFuse()) {
      return SpmmDriver<Index>(spmm, &sddmm, planner.PlanFused()).Run(executor);
    }
  }

  // In the order of the values, SDDMM writes its output sequentially.
  SddmmProblem<Index> direct_sddmm = sddmm;
  if (csc_index.indptr) {
    direct_sddmm.csr_index = csc_index;
    std::swap(direct_sddmm.u, direct_sddmm.v);
  }
  return Spmm(spmm, executor) && Sddmm(direct_sddmm, executor);
}

template bool Spmm(const SpmmProblem<int32_t>&, const Executor&);
template bool Spmm(const SpmmProblem<int64_t>&, const Executor&);
template bool SpmmAndSddmm(const SpmmProblem<int32_t>&, const SddmmProblem<int32_t>&,
                           const Executor&);
template bool SpmmAndSddmm(const SpmmProblem<int64_t>&, const SddmmProblem<int64_t>&,
                           const Executor&);

}  // namespace jaxops::cpu
