// The CPU operations, for int32_t and int64_t indices. Each returns false on an invalid index,
// without any out-of-bounds access. Its result is then unspecified.
#pragma once

#include "xla_ffi/common/messages.h"
#include "xla_ffi/common/problem.h"
#include "xla_ffi/cpu/runtime/parallel.h"

namespace jaxops::cpu {

template <class Index>
bool Spmm(const SpmmProblem<Index>& problem, const Executor& executor);

template <class Index>
bool Sddmm(const SddmmProblem<Index>& problem, const Executor& executor);

template <class Index>
bool PassMessages(const MessageProblem<Index>& problem, const Executor& executor);

void SwapAxes(const SwapAxesProblem& problem, const Executor& executor);

// Solves both problems, in one pass if that is faster. They must share their index
// and dtype, and `sddmm.v` must be `spmm.b`.
template <class Index>
bool SpmmAndSddmm(const SpmmProblem<Index>& spmm, const SddmmProblem<Index>& sddmm,
                  const Executor& executor);

template <class Index>
bool Softmax(const SoftmaxProblem<Index>& problem, const Executor& executor);

template <class Index>
bool ScatterArgCotangent(const ArgCotangentProblem<Index>& problem, const Executor& executor);

// Groups coordinates by row, with a stable sort.
template <class Index>
bool Compress(const Coordinates<Index>& coordinates, const CompressedIndexBuffers<Index>& out,
              const Executor& executor);

// Groups by column an index that has no `value_indices`.
template <class Index>
bool Transpose(const CompressedIndex<Index>& index, const CompressedIndexBuffers<Index>& out,
               const Executor& executor);

}  // namespace jaxops::cpu
