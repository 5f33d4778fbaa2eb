#include "xla_ffi/cpu/runtime/parallel.h"

#include <atomic>
#include <cmath>
#include <exception>
#include <memory>

#include <thread>
#include <vector>

namespace jaxops::cpu {
namespace {

// Shared with the scheduled workers, which may start after the loop has finished. They then claim
// no task, and so never access `body`, which has been destroyed.
class ParallelLoop {
 public:
  ParallelLoop(int64_t task_count, int64_t worker_count, const TaskBody& body)
      : body_(body), ranges_(worker_count), unfinished_count_(task_count) {
    for (int64_t worker = 0; worker < worker_count; ++worker) {
      ranges_[worker].next = GetSplitPoint(task_count, worker_count, worker);
      ranges_[worker].end = GetSplitPoint(task_count, worker_count, worker + 1);
    }
  }

  // Runs the worker's own range of tasks, and then steals from the other ranges.
  void RunWorker(int64_t worker) noexcept {
    int64_t finished_count = 0;
    for (size_t i = 0; i < ranges_.size(); ++i) {
      TaskRange& range = ranges_[(worker + i) % ranges_.size()];
      for (int64_t task; (task = range.next.fetch_add(1)) < range.end; ++finished_count) {
        if (is_successful_) RunTask(task);
      }
    }
    unfinished_count_ -= finished_count;
  }

  bool Wait() {
    // Spins, since at most one short task per worker remains.
    while (unfinished_count_ > 0) std::this_thread::yield();
    if (error_) std::rethrow_exception(error_);
    return is_successful_;
  }

 private:
  struct alignas(128) TaskRange {
    std::atomic<int64_t> next;
    int64_t end;
  };

  void RunTask(int64_t task) noexcept {
    try {
      if (!body_(task)) is_successful_ = false;
    } catch (...) {
      if (is_successful_.exchange(false)) error_ = std::current_exception();
    }
  }

  const TaskBody& body_;
  std::vector<TaskRange> ranges_;
  std::atomic<int64_t> unfinished_count_;
  std::atomic<bool> is_successful_ = true;
  std::exception_ptr error_;
};

}  // namespace

int64_t CountWorkers(int64_t thread_count, int64_t task_count, int64_t cost) {
  // Minimizes cost / worker_count + worker_count * kWakeupCost.
  const auto optimal_count = static_cast<int64_t>(std::sqrt(cost / kWakeupCost));
  return std::max<int64_t>(1, std::min({thread_count, task_count, optimal_count}));
}

bool RunOnWorkers(const Executor& executor, int64_t task_count, int64_t worker_count,
                  const TaskBody& body) {
  const auto loop = std::make_shared<ParallelLoop>(task_count, worker_count, body);
  try {
    for (int64_t worker = 1; worker < worker_count; ++worker) {
      executor.schedule([loop, worker] { loop->RunWorker(worker); });
    }
  } catch (const std::exception&) {
    // Out of memory or of threads. Unwinding would destroy `body` while started workers use it, so
    // the loop continues with fewer workers.
  }
  loop->RunWorker(0);
  return loop->Wait();
}

}  // namespace jaxops::cpu
