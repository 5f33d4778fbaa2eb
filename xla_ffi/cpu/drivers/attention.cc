// The attention driver. One task takes all entries of a node, so no two tasks write the same row.
#include "xla_ffi/cpu/attention.h"

#include <algorithm>
#include <string>
#include <vector>

#include "xla_ffi/cpu/plan/partition.h"
#include "xla_ffi/cpu/runtime/isa.h"
#include "xla_ffi/cpu/runtime/memory.h"

namespace jaxops::cpu {
namespace {

// Bounds the memory of the tasks' partial sums of `weight_terms`, in elements.
constexpr int64_t kMaxPartialTermCount = 1 << 20;

struct AttentionStaging {
  int32_t node_starts[kMaxBlockRows + 1];
  int32_t neighbors[kMaxBlockEntries + kAttentionPrefetchDistance];
  int64_t slots[kMaxBlockEntries + kAttentionPrefetchDistance];
};

AttentionKernel* SelectKernel() {
#if defined(__x86_64__)
  const std::string isa = GetActiveIsa();
  if (isa == "avx512") return avx512::AttendStrip;
  if (isa == "avx2") return avx2::AttendStrip;
#endif
  return baseline::AttendStrip;
}

// Copies `count` indices and pads them for prefetching. Returns whether all are below `bound`.
template <class Index, class Staged>
bool StageCheckedIndices(const Index* indices, int64_t count, int64_t bound, Staged* staged) {
  using Unsigned = std::make_unsigned_t<Index>;
  Unsigned is_invalid = 0;
  for (int64_t i = 0; i < count; ++i) {
    is_invalid |= static_cast<Unsigned>(indices[i]) >= static_cast<Unsigned>(bound);
    staged[i] = indices[i];
  }
  std::fill_n(staged + count, kAttentionPrefetchDistance, 0);
  return !is_invalid;
}

template <class Index>
bool StageBlock(const CompressedIndex<Index>& index, const Block& block, bool needs_slots,
                AttentionStaging& staging) {
  const int64_t first = block.first_entry, count = block.entry_count;
  for (int64_t r = 1; r < block.row_count; ++r) {
    staging.node_starts[r] = index.indptr[block.first_row + r] - first;
  }
  staging.node_starts[0] = 0;
  staging.node_starts[block.row_count] = count;
  if (index.value_indices) {
    if (!StageCheckedIndices(index.value_indices + first, count, index.capacity, staging.slots)) {
      return false;
    }
  } else if (needs_slots) {
    for (int64_t i = 0; i < count + kAttentionPrefetchDistance; ++i) {
      staging.slots[i] = std::min(first + i, index.capacity - 1);
    }
  }
  return StageCheckedIndices(index.indices + first, count, index.column_count, staging.neighbors);
}

// Sets the cotangents of the padding to 0. Returns whether its slots are valid.
template <class T, class Index>
bool ClearPadding(const AttentionProblem<Index>& problem) {
  const CompressedIndex<Index>& index = problem.csr_index;
  const int64_t head_count = problem.config.head_count;
  for (int64_t entry = index.nnz(); entry < index.capacity; ++entry) {
    const int64_t slot = index.value_indices ? index.value_indices[entry] : entry;
    if (slot < 0 || slot >= index.capacity) return false;
    for (std::byte* array : {problem.arrays.bias_cotangent, problem.arrays.dropout_cotangent}) {
      if (array) std::fill_n(reinterpret_cast<T*>(array) + slot * head_count, head_count, 0);
    }
  }
  return true;
}

template <class T>
std::vector<T> ExpandWeights(const AttentionConfig& config, const std::byte* weights) {
  std::vector<T> expanded(config.head_count * config.width);
  const int64_t repeat_count = config.score == AttentionScore::kDot ? config.width : 1;
  for (size_t i = 0; i < expanded.size(); ++i) {
    expanded[i] = reinterpret_cast<const T*>(weights)[i / repeat_count];
  }
  return expanded;
}

template <class T, class Index>
bool RunPass(const AttentionProblem<Index>& problem, const Executor& executor) {
  const auto& [index, config, arrays] = problem;
  if (!HasValidIndptrEnds(index) || !ClearPadding<T>(problem)) return false;
  constexpr int64_t kCostPerHead = 2, kTypicalLanes = 16;
  const int64_t cost = GetTraversalCost(index.row_count, index.nnz()) * config.head_count *
                       (kCostPerHead + CeilDiv(config.width + config.value_width, kTypicalLanes));
  const int64_t term_count = arrays.weight_terms ? config.head_count * config.width : 0;
  const int64_t chunk_count =
      std::min(CountChunks(cost), CeilDiv(kMaxPartialTermCount, term_count + 1));
  const bool needs_slots =
      arrays.bias || arrays.dropout_scale || arrays.bias_cotangent || arrays.dropout_cotangent;
  const std::vector<T> weights = ExpandWeights<T>(config, arrays.weights);
  std::vector<std::vector<T>> partial_terms(chunk_count);
  AttentionKernel* const kernel = SelectKernel();

  const auto run_chunk = [&](int64_t task) {
    const auto chunk = FindChunk(problem.csr_index, chunk_count, task);
    if (!chunk) return false;
    const Index* const indptr = problem.csr_index.indptr;
    const Chunk whole_rows{{chunk->begin.row, indptr[chunk->begin.row]},
                           {chunk->end.row, indptr[chunk->end.row]}};
    std::vector<T> running_statistics(2 * problem.config.head_count);
    partial_terms[task].resize(term_count);
    const AttentionState state{
        reinterpret_cast<const std::byte*>(weights.data()),
        reinterpret_cast<std::byte*>(running_statistics.data()),
        term_count > 0 ? reinterpret_cast<std::byte*>(partial_terms[task].data()) : nullptr};
    AttentionStaging& staging = GetThreadLocalBuffer<AttentionStaging>();
    return ForEachBlock(problem.csr_index, whole_rows, kMaxBlockRows, [&](const Block& block) {
      if (!StageBlock(problem.csr_index, block, needs_slots, staging)) return false;
      const int64_t end_entry = block.first_entry + block.entry_count;
      kernel(problem.config, problem.arrays,
             {block.first_row, block.row_count, staging.node_starts, staging.neighbors,
              staging.slots, block.first_entry == indptr[block.first_row],
              end_entry == indptr[block.first_row + block.row_count]},
             state);
      return true;
    });
  };
  if (!ParallelFor(executor, chunk_count, cost, run_chunk)) return false;

  T* const terms = reinterpret_cast<T*>(arrays.weight_terms);
  std::fill_n(terms, term_count, 0);
  for (const std::vector<T>& partial : partial_terms) {
    for (int64_t i = 0; i < term_count; ++i) terms[i] += partial[i];
  }
  return true;
}

}  // namespace

template <class Index>
bool Attend(const AttentionProblem<Index>& problem, const Executor& executor) {
  return problem.config.dtype == DType::kF32 ? RunPass<float>(problem, executor)
                                             : RunPass<double>(problem, executor);
}

template bool Attend(const AttentionProblem<int32_t>&, const Executor&);
template bool Attend(const AttentionProblem<int64_t>&, const Executor&);

}  // namespace jaxops::cpu
