// Packs strips of a product's dense operand into panels, whose rows are whole, aligned vectors.
#pragma once

#include <algorithm>
#include <atomic>
#include <utility>

#include "xla_ffi/common/problem.h"
#include "xla_ffi/cpu/plan/machine.h"
#include "xla_ffi/cpu/plan/partition.h"
#include "xla_ffi/cpu/plan/plan.h"
#include "xla_ffi/cpu/runtime/isa.h"
#include "xla_ffi/cpu/runtime/memory.h"
#include "xla_ffi/cpu/runtime/parallel.h"

namespace jaxops::cpu {

// The columns [first, first + width) of the dense operand.
struct Panel {
  int64_t first;
  int64_t width;
  ConstRows dense;
};

// The panel that a thread packed most recently.
struct ThreadLocalPanel {
  // Identifies the packed contents, uniquely across panels and calls.
  static inline thread_local uint64_t key = 0;

  static uint64_t ReserveKeys(int64_t count) {
    static std::atomic<uint64_t> next = 1;
    return next.fetch_add(count, std::memory_order_relaxed);
  }

  std::byte bytes[kHugePageBytes];
};

// A plan with Packing::kNone has one panel, which is the operand itself.
template <class Index>
class Panels {
 public:
  Panels(const SpmmProblem<Index>& problem, const Plan& plan, const Executor& executor)
      : problem_(problem),
        plan_(plan),
        executor_(executor),
        kernels_(GetKernels(problem.dtype)),
        element_bytes_(GetByteWidth(problem.dtype)),
        panel_width_(plan.IsPacked() ? plan.strip_width : problem.width),
        count_(CeilDiv(problem.width, panel_width_)),
        panel_bytes_(problem.csr_index.column_count * GetRowBytes(panel_width_)),
        storage_(plan.IsPacked() ? SelectStorage() : PanelStorage::kUnpacked),
        panels_per_batch_(
            storage_ == PanelStorage::kShared
                ? std::clamp<int64_t>(kBatchBytes / (panel_bytes_ + 1), 1, GetMaxConcurrentPanels())
                : GetMaxConcurrentPanels()),
        shared_panels_(storage_ == PanelStorage::kShared ? Scratch(panels_per_batch_ * panel_bytes_)
                                                         : Scratch()),
        first_key_(storage_ == PanelStorage::kThreadLocal ? ThreadLocalPanel::ReserveKeys(count_)
                                                          : 0) {}

  int64_t count() const { return count_; }

  // Runs body(chunk, panel) for every pair. Returns whether every chunk was valid and every call
  // returned true.
  template <class Body>
  bool ForEachTask(const Body& body) const {
    for (int64_t first = 0, count; first < count_; first += count) {
      count = PackBatch(first);
      const auto run = [&](int64_t task) {
        const auto chunk =
            FindChunk(problem_.csr_index, plan_.chunk_count, task % plan_.chunk_count);
        return chunk && body(*chunk, GetPanel(first + task / plan_.chunk_count));
      };
      const int64_t cost = plan_.cost / count_ * count;
      if (!ParallelFor(executor_, count * plan_.chunk_count, cost, run)) return false;
    }
    return true;
  }

 private:
  enum class PanelStorage { kUnpacked, kShared, kThreadLocal };

  // Shared panels are packed in batches of about this size, which stay in L3.
  static constexpr int64_t kBatchBytes = 4 << 20;

  // Replaces the current batch with the panels from `first` on, and returns their number.
  int64_t PackBatch(int64_t first) const {
    const int64_t panel_count = std::min(panels_per_batch_, count_ - first);
    if (storage_ != PanelStorage::kShared) return panel_count;
    constexpr int64_t kRowsPerTask = 512;
    const int64_t row_count = problem_.csr_index.column_count,
                  part_count = CeilDiv(row_count, kRowsPerTask);
    ParallelFor(executor_, panel_count * part_count,
                panel_count * panel_bytes_ / kCopyBytesPerCostUnit, [&](int64_t task) {
                  const int64_t row = task % part_count * kRowsPerTask;
                  Pack(first + task / part_count, row, std::min(kRowsPerTask, row_count - row),
                       GetSharedPanel(first + task / part_count));
                  return true;
                });
    return panel_count;
  }

  // The result is valid until this thread's next call.
  Panel GetPanel(int64_t panel_index) const {
    const int64_t first = panel_index * panel_width_, width = GetPanelWidth(panel_index);
    if (storage_ == PanelStorage::kUnpacked) return {first, width, GetOperandRows(0, 0, width)};
    if (storage_ == PanelStorage::kShared)
      return {first, width, {GetSharedPanel(panel_index), GetRowBytes(width)}};
    std::byte* const local_panel = GetThreadLocalBuffer<ThreadLocalPanel>().bytes;
    if (std::exchange(ThreadLocalPanel::key, first_key_ + panel_index) !=
        first_key_ + panel_index) {
      Pack(panel_index, 0, problem_.csr_index.column_count, local_panel);
    }
    return {first, width, {local_panel, GetRowBytes(width)}};
  }

  int64_t GetMaxConcurrentPanels() const {
    return plan_.packing == Packing::kSerialPanels ? 1 : count_;
  }

  // Cache lines that one core wrote are slow to read from another, and slow to invalidate in the
  // next call. So each thread packs its own copy, if its reuse of the dense rows amortizes that.
  // The choice does not affect the results.
  PanelStorage SelectStorage() const {
    const int64_t panel_count = GetMaxConcurrentPanels();
    const int64_t worker_count = CountWorkers(
        executor_.thread_count, panel_count * plan_.chunk_count, plan_.cost / count_ * panel_count);
    const int64_t entry_count = problem_.csr_index.nnz() / CeilDiv(worker_count, panel_count);
    const int64_t min_reuse = GetMachine().tuning.min_reuse_for_thread_local_panels;
    return panel_bytes_ <= int64_t{sizeof(ThreadLocalPanel)} &&
                   entry_count >= min_reuse * problem_.csr_index.column_count
               ? PanelStorage::kThreadLocal
               : PanelStorage::kShared;
  }

  int64_t GetPanelWidth(int64_t panel_index) const {
    return std::min(panel_width_, problem_.width - panel_index * panel_width_);
  }

  // The row size that Strip::is_packed requires.
  int64_t GetRowBytes(int64_t width) const {
    width = std::min(width, problem_.width);
    const int64_t lanes = width < kernels_.lanes ? 1 : kernels_.lanes;
    return CeilDiv(width, lanes) * lanes * element_bytes_;
  }

  std::byte* GetSharedPanel(int64_t panel_index) const {
    return shared_panels_.get() + panel_index % panels_per_batch_ * panel_bytes_;
  }

  ConstRows GetOperandRows(int64_t major, int64_t minor, int64_t length) const {
    return {problem_.b + (major * length + minor) * element_bytes_, length * element_bytes_};
  }

  void Pack(int64_t panel_index, int64_t row, int64_t row_count, std::byte* panel) const {
    const int64_t first = panel_index * panel_width_, width = GetPanelWidth(panel_index),
                  stride = GetRowBytes(width);
    const auto copy = [&](int64_t column, int64_t offset, int64_t count) {
      const Rows to{panel + row * stride + offset * element_bytes_, stride};
      if (problem_.column_major) {
        kernels_.swap_axes(GetOperandRows(column, row, problem_.csr_index.column_count), to, count,
                           row_count);
      } else {
        kernels_.copy(GetOperandRows(row, column, problem_.width), to, row_count, count);
      }
    };
    const int64_t lanes = std::min(kernels_.lanes, width);
    const int64_t full_vector_width = width / lanes * lanes;
    copy(first, 0, full_vector_width);
    if (full_vector_width < width) copy(first + width - lanes, full_vector_width, lanes);
  }

  const SpmmProblem<Index>& problem_;
  const Plan& plan_;
  const Executor& executor_;
  const Kernels& kernels_;
  const int64_t element_bytes_;
  const int64_t panel_width_;
  const int64_t count_;
  const int64_t panel_bytes_;
  const PanelStorage storage_;
  const int64_t panels_per_batch_;
  const Scratch shared_panels_;
  const uint64_t first_key_;
};

}  // namespace jaxops::cpu
