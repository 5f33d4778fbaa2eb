// One call of a CPU handler: its buffers and attributes, its batch, and how it reports a violation.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

#include "xla_ffi/common/binding.h"
#include "xla_ffi/common/launch_log.h"
#include "xla_ffi/cpu/drivers/find_violation.h"
#include "xla_ffi/cpu/runtime/memory.h"
#include "xla_ffi/cpu/runtime/parallel.h"

namespace jaxops::cpu {

inline Executor MakeExecutor(xla::ffi::ThreadPool& pool) {
  return {std::max<int64_t>(pool.num_threads(), 1),
          [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); }};
}

struct Context {
  const char* name;
  xla::ffi::ThreadPool& pool;
  int32_t device;
  const xla::ffi::RemainingArgs& operands;
  const xla::ffi::RemainingRets& results;
  const xla::ffi::Dictionary& attributes;

  template <class T>
  T GetAttribute(const char* attribute_name) const {
    return GetValueOrThrow(attributes.get<T>(attribute_name));
  }

  Buffer GetOperand(size_t index) const { return GetValueOrThrow(operands.get<Buffer>(index)); }
  Result GetResult(size_t index) const { return GetValueOrThrow(results.get<Buffer>(index)); }
};

// Throws, or records the violation and poisons all results if the attribute `poison` is set. It is
// set where an exception on one device would deadlock the others.
inline void ReportViolation(const Context& context, const Recorder& recorder,
                            const IndexViolation& violation, int64_t batch_index,
                            int64_t batch_size) {
  if (!context.GetAttribute<bool>("poison")) {
    const std::string suffix = " (in batch element " + std::to_string(batch_index) + ")";
    throw std::invalid_argument(violation.check.FormatMessage() + (batch_size > 1 ? suffix : ""));
  }
  recorder.Record(violation.check, violation.location, batch_index, 0);
  for (size_t index = 0; index < context.results.size(); ++index) {
    const Buffer result = *context.GetResult(index);
    const DType dtype = GetDType(result);
    auto* const data = static_cast<std::byte*>(result.untyped_data());
    for (int64_t i = 0, count = result.element_count(); i < count; ++i) {
      PoisonElement(dtype, data, i);
    }
  }
}

// Checks the guards, and calls solve(call.GetProblem<Index>(batch_index), batch_index, executor)
// for each batch element. If that returns false, it reports the problem's first invalid index.
template <class SparseCall, class Solve>
void RunBatch(const Context& context, const SparseCall& call, int64_t width, const Solve& solve) {
  const Recorder recorder = LaunchLog::GetInstance().Add(
      {context.name, context.device, 0, context.GetAttribute<int64_t>("site")});
  const int64_t batch_size = call.batch.size;
  for (size_t index = 0; index < context.results.size(); ++index) {
    const Buffer result = *context.GetResult(index);
    AdviseHugePages(result.untyped_data(), result.size_bytes());
  }

  const Guards guards = DecodeGuards(context.GetOperand(0));
  for (int64_t i = 0; i < guards.count; ++i) {
    if (const auto violation = GetViolation(guards.CheckGuard(i))) {
      return ReportViolation(context, recorder, *violation, i, batch_size);
    }
  }

  const auto run = [&]<class Index>(Index) {
    constexpr int64_t kSetupCost = 200, kTypicalLanes = 16;
    const int64_t cost =
        kSetupCost + (call.capacity + call.row_count) * CeilDiv(width, kTypicalLanes);
    const auto solve_element = [&](int64_t batch_index, const Executor& executor) {
      return solve(call.template GetProblem<Index>(batch_index), batch_index, executor);
    };
    if (ForEachBatchElement(MakeExecutor(context.pool), batch_size, cost, solve_element)) return;
    for (int64_t i = 0; i < batch_size; ++i) {
      if (const auto violation = FindViolation(call.template GetProblem<Index>(i))) {
        return ReportViolation(context, recorder, *violation, i, batch_size);
      }
    }
    throw std::runtime_error("the index arrays were modified during the call");
  };
  call.index_dtype == DType::kS32 ? run(int32_t{}) : run(int64_t{});
}

}  // namespace jaxops::cpu
