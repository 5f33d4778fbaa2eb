// The scatter driver for SpMM, which traverses `csc_index` and so reads the values sequentially.
// Each chunk of columns accumulates into its own partial result, and these are added in order.
#pragma once

#include <algorithm>
#include <cstring>
#include <optional>

#include "xla_ffi/cpu/drivers/staging.h"
#include "xla_ffi/cpu/operations.h"
#include "xla_ffi/cpu/plan/partition.h"
#include "xla_ffi/cpu/plan/planner.h"
#include "xla_ffi/cpu/runtime/isa.h"
#include "xla_ffi/cpu/runtime/memory.h"

namespace jaxops::cpu {

// Returns the result of `plan_scatter`, a method of Planner, if `problem` can be scattered.
template <class Index>
std::optional<Plan> TryPlanScatter(const SpmmProblem<Index>& problem,
                                   std::optional<Plan> (Planner::*plan_scatter)() const) {
  const CompressedIndex<Index>& index = problem.csc_index;
  if (!index.indptr || !HasValidIndptrEnds(index) || !GetKernels(problem.dtype).spmm_scatter ||
      problem.width * GetByteWidth(problem.dtype) > kMaxScatterBytes) {
    return std::nullopt;
  }
  const auto plan = (MakePlanner(index, problem.width, problem.dtype).*plan_scatter)();
  const uint64_t max_row_length = GetMachine().tuning.max_row_length_for_scatter;
  return plan && GetMaxRowLength(problem.csr_index) <= max_row_length ? plan : std::nullopt;
}

// Also solves `sddmm`, unless it is null, except for zeroing its padding.
template <class Index>
bool SpmmScatter(const SpmmProblem<Index>& problem, const Plan& plan, const Executor& executor,
                 const SddmmProblem<Index>* sddmm = nullptr) {
  const CompressedIndex<Index>& index = problem.csc_index;
  const Kernels& kernels = GetKernels(problem.dtype);
  const int64_t element_bytes = GetByteWidth(problem.dtype);
  const int64_t stride = problem.width * element_bytes;
  const int64_t bytes = index.column_count * stride;
  const int64_t partial_stride = CeilDiv(bytes, kCacheLineBytes) * kCacheLineBytes;
  const Scratch partials =
      plan.chunk_count > 1 ? Scratch((plan.chunk_count - 1) * partial_stride) : Scratch();
  const auto get_partial = [&](int64_t chunk) {
    return chunk == 0 ? problem.out : partials.get() + (chunk - 1) * partial_stride;
  };

  const auto run_chunk = [&](int64_t task) {
    std::memset(get_partial(task), 0, bytes);
    const auto chunk = FindChunk(index, plan.chunk_count, task);
    return chunk && ForEachBlock(index, *chunk, kMaxBlockRows, [&](const Block& block) {
             Strip strip = StageIndices(index, block, plan.prefetch_distance,
                                        GetThreadLocalBuffer<IndexStaging>());
             strip.dense = {get_partial(task), stride};
             strip.width = problem.width;
             const std::byte* const values = problem.values + block.first_entry * element_bytes;
             const ConstRows left{problem.b + block.first_row * stride, stride};
             if (sddmm) {
               kernels.spmm_scatter_sddmm(strip, values, left, sddmm->u,
                                          sddmm->out + block.first_entry * element_bytes);
             } else {
               kernels.spmm_scatter(strip, values, left);
             }
             return true;
           });
  };
  if (!ParallelFor(executor, plan.chunk_count, plan.cost, run_chunk)) return false;

  constexpr int64_t kTileBytes = 16 << 10;
  const int64_t cost = (plan.chunk_count - 1) * bytes / kCopyBytesPerCostUnit;
  return ParallelFor(executor, CeilDiv(bytes, kTileBytes), cost, [&](int64_t tile) {
    const int64_t offset = tile * kTileBytes;
    const int64_t count = std::min(kTileBytes, bytes - offset) / element_bytes;
    for (int64_t chunk = 1; chunk < plan.chunk_count; ++chunk) {
      kernels.add(get_partial(chunk) + offset, problem.out + offset, count);
    }
    return true;
  });
}

// SpmmScatter, with transposes around it if `problem.column_major` is set.
template <class Index>
bool SpmmScatterAnyLayout(const SpmmProblem<Index>& problem, const Plan& plan,
                          const Executor& executor) {
  if (!problem.column_major) return SpmmScatter(problem, plan, executor);
  const int64_t row_count = problem.csr_index.row_count,
                column_count = problem.csr_index.column_count;
  const int64_t stride = problem.width * GetByteWidth(problem.dtype);
  const Scratch b(column_count * stride), out(row_count * stride);
  SwapAxes({problem.width, column_count, problem.dtype, problem.b, b.get()}, executor);
  SpmmProblem<Index> row_major = problem;
  row_major.b = b.get();
  row_major.out = out.get();
  if (!SpmmScatter(row_major, plan, executor)) return false;
  SwapAxes({row_count, problem.width, problem.dtype, out.get(), problem.out}, executor);
  return true;
}

}  // namespace jaxops::cpu
