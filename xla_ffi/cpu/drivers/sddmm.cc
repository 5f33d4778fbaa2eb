// The SDDMM driver: runs the kernel over chunks of entries.
#include <algorithm>

#include "xla_ffi/cpu/drivers/find_violation.h"
#include "xla_ffi/cpu/drivers/panels.h"
#include "xla_ffi/cpu/drivers/sddmm_accumulator.h"
#include "xla_ffi/cpu/drivers/staging.h"
#include "xla_ffi/cpu/operations.h"
#include "xla_ffi/cpu/plan/partition.h"
#include "xla_ffi/cpu/plan/planner.h"
#include "xla_ffi/cpu/runtime/isa.h"
#include "xla_ffi/cpu/runtime/memory.h"

namespace jaxops::cpu {
namespace {

template <class Index>
bool ComputeSddmm(const SddmmProblem<Index>& problem, const Executor& executor) {
  const Plan plan = MakePlanner(problem.csr_index, problem.width, problem.dtype).PlanSddmm();
  // Panels packs `b`, which is accessed as `v` is here.
  SpmmProblem<Index> spmm{};
  spmm.csr_index = problem.csr_index;
  spmm.width = problem.width;
  spmm.dtype = problem.dtype;
  spmm.b = problem.v;
  const Panels<Index> panels(spmm, plan, executor);
  const SddmmAccumulator<Index> dots(problem, panels.count());
  const Kernels& kernels = GetKernels(problem.dtype);

  return panels.ForEachTask([&](const Chunk& chunk, const Panel& panel) {
    return ForEachBlock(problem.csr_index, chunk, kMaxBlockRows, [&](const Block& block) {
      Strip strip = StageIndices(problem.csr_index, block, plan.prefetch_distance,
                                 GetThreadLocalBuffer<IndexStaging>());
      strip.is_packed = plan.IsPacked();
      const auto compute_dots = [&](ConstRows left, std::byte* sums) {
        kernels.sddmm(strip, left, sums);
      };
      for (int64_t offset = 0; offset < panel.width; offset += plan.strip_width) {
        strip.dense = {panel.dense.data + offset * GetByteWidth(problem.dtype), panel.dense.stride};
        strip.width = std::min(plan.strip_width, panel.width - offset);
        if (!dots.AddStrip(block, panel.first + offset, strip.width, compute_dots)) return false;
      }
      return true;
    });
  });
}

}  // namespace

template <class Index>
bool Sddmm(const SddmmProblem<Index>& problem, const Executor& executor) {
  const CompressedIndex<Index>& index = problem.csr_index;
  if (problem.width == 0) {
    return !FindViolation(index) && ZeroSlotsFrom(index, 0, problem.out_dtype, problem.out);
  }
  if (!HasValidIndptrEnds(index) ||
      !ZeroSlotsFrom(index, index.nnz(), problem.out_dtype, problem.out))
    return false;
  return ComputeSddmm(problem, executor);
}

template bool Sddmm(const SddmmProblem<int32_t>&, const Executor&);
template bool Sddmm(const SddmmProblem<int64_t>&, const Executor&);

}  // namespace jaxops::cpu
