// Runs tasks on a thread pool that the caller owns.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

#include "xla_ffi/common/portable.h"

namespace jaxops::cpu {

// A thread pool. The default has only the calling thread.
struct Executor {
  int64_t thread_count = 1;
  std::function<void(std::function<void()>)> schedule;
};

// One cost unit is about one vector FMA with its load, or half a nanosecond. This is the caller's
// cost of waking a thread.
inline constexpr int64_t kWakeupCost = 6'000;

// Copying this many bytes costs one unit.
inline constexpr int64_t kCopyBytesPerCostUnit = 16;

// The number of workers that ParallelFor uses.
int64_t CountWorkers(int64_t thread_count, int64_t task_count, int64_t cost);

// Returns false to cancel the loop.
using TaskBody = std::function<bool(int64_t task)>;

// Runs tasks [0, task_count) and returns whether all returned true. Exceptions propagate to the
// caller. Each worker runs mostly consecutive tasks.
//
// The caller may itself be a pool thread, so it never waits for a scheduled worker to start: it
// steals all unclaimed tasks, and waits only for those that are already running.
bool RunOnWorkers(const Executor& executor, int64_t task_count, int64_t worker_count,
                  const TaskBody& body);

// RunOnWorkers with the number of workers that is fastest for the total `cost`.
template <class Body>
bool ParallelFor(const Executor& executor, int64_t task_count, int64_t cost, const Body& body) {
  const int64_t worker_count = CountWorkers(executor.thread_count, task_count, cost);
  if (worker_count > 1) return RunOnWorkers(executor, task_count, worker_count, std::cref(body));
  for (int64_t task = 0; task < task_count; ++task) {
    if (!body(task)) return false;
  }
  return true;
}

// Runs body(batch_index, executor) for each batch element. It parallelizes across the elements if
// they are many or small, and otherwise within each.
template <class Body>
bool ForEachBatchElement(const Executor& executor, int64_t batch_size, int64_t cost_per_element,
                         const Body& body) {
  const bool parallelizes_batch =
      batch_size >= 8 * executor.thread_count || cost_per_element < 16 * kWakeupCost;
  const Executor serial_executor;
  const int64_t task_count = std::min(batch_size, 64 * executor.thread_count);
  return ParallelFor(
      parallelizes_batch ? executor : serial_executor, task_count, batch_size * cost_per_element,
      [&](int64_t task) {
        const int64_t end = GetSplitPoint(batch_size, task_count, task + 1);
        for (int64_t batch_index = GetSplitPoint(batch_size, task_count, task); batch_index < end;
             ++batch_index) {
          if (!body(batch_index,
                    parallelizes_batch && batch_size > 1 ? serial_executor : executor)) {
            return false;
          }
        }
        return true;
      });
}

}  // namespace jaxops::cpu
