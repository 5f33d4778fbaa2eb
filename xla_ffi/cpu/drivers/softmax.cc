// The softmax driver. A row is never split, since each result depends on the whole row.
#include <algorithm>
#include <stdexcept>
#include <string>

#include "xla_ffi/cpu/drivers/staging.h"
#include "xla_ffi/cpu/operations.h"
#include "xla_ffi/cpu/plan/partition.h"
#include "xla_ffi/cpu/runtime/isa.h"
#include "xla_ffi/cpu/runtime/memory.h"

namespace jaxops::cpu {
namespace {

constexpr int64_t kCostPerEntry = 2;

// The size of the values, the tangents and the results, each padded by one vector.
constexpr int64_t GetStagingBytes(int64_t entry_count, DType dtype) {
  return 3 * (entry_count * GetByteWidth(dtype) + kCacheLineBytes);
}

struct SoftmaxBuffer {
  std::byte bytes[GetStagingBytes(kMaxBlockEntries, DType::kF64)];
};

template <class Index>
bool ComputeBlockSoftmax(const SoftmaxProblem<Index>& problem, const Block& block,
                         const int32_t* row_starts, std::byte* staging) {
  const CompressedIndex<Index>& index = problem.csr_index;
  const int64_t element_bytes = GetByteWidth(problem.dtype),
                bytes = block.entry_count * element_bytes;
  const auto stage = [&](const std::byte* slots, std::byte* to) {
    if (index.value_indices) {
      return GatherValues(index, block.first_entry, block.entry_count, problem.dtype, slots, to);
    }
    std::copy_n(slots + block.first_entry * element_bytes, bytes, to);
    return true;
  };
  std::byte* const values = staging;
  std::byte* const tangents = values + bytes + kCacheLineBytes;
  std::byte* const results = tangents + bytes + kCacheLineBytes;
  if (!stage(problem.values, values)) return false;

  const Kernels& kernels = GetKernels(problem.dtype);
  if (!problem.tangents) {
    kernels.softmax(block.row_count, row_starts, values, results);
  } else if (stage(problem.tangents, tangents)) {
    kernels.softmax_tangent(block.row_count, row_starts, values, tangents, results);
  }
  if (index.value_indices) {
    return ScatterValues(index, block.first_entry, block.entry_count, problem.dtype, results,
                         problem.out);
  }
  std::copy_n(results, bytes, problem.out + block.first_entry * element_bytes);
  return true;
}

template <class Index>
bool ComputeLongRowSoftmax(const SoftmaxProblem<Index>& problem, int64_t row) {
  const int64_t first = problem.csr_index.indptr[row];
  const int64_t entry_count = problem.csr_index.indptr[row + 1] - first;
  if (entry_count > kMaxDimension) {
    throw std::invalid_argument("expected fewer than 2**31 entries in row " + std::to_string(row) +
                                ", got " + std::to_string(entry_count));
  }
  const int32_t row_starts[] = {0, static_cast<int32_t>(entry_count)};
  return ComputeBlockSoftmax(problem, {row, 1, first, entry_count, false}, row_starts,
                             Scratch(GetStagingBytes(entry_count, problem.dtype)).get());
}

}  // namespace

template <class Index>
bool Softmax(const SoftmaxProblem<Index>& problem, const Executor& executor) {
  const CompressedIndex<Index>& index = problem.csr_index;
  if (!HasValidIndptrEnds(index) ||
      !ZeroSlotsFrom(index, index.nnz(), problem.dtype, problem.out)) {
    return false;
  }
  const int64_t cost = kCostPerEntry * GetTraversalCost(index.row_count, index.nnz()),
                chunk_count = CountChunks(cost);
  return ParallelFor(executor, chunk_count, cost, [&](int64_t task) {
    const auto chunk = FindChunk(index, chunk_count, task);
    return chunk && ForEachBlock(index, *chunk, kMaxBlockRows, [&](const Block& block) {
             const Strip strip =
                 StageIndices(index, block, 0, GetThreadLocalBuffer<IndexStaging>());
             if (!AreAllInRange(strip.columns, block.entry_count, index.column_count)) return false;
             if (block.is_row_segment) {
               return block.first_entry > index.indptr[block.first_row] ||
                      ComputeLongRowSoftmax(problem, block.first_row);
             }
             return ComputeBlockSoftmax(problem, block, strip.row_starts,
                                        GetThreadLocalBuffer<SoftmaxBuffer>().bytes);
           });
  });
}

template bool Softmax(const SoftmaxProblem<int32_t>&, const Executor&);
template bool Softmax(const SoftmaxProblem<int64_t>&, const Executor&);

}  // namespace jaxops::cpu
