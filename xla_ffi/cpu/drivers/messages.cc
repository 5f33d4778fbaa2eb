// The driver of message passing. One thread reduces a whole row, in the order of its entries.
#include <algorithm>
#include <optional>
#include <vector>

#include "xla_ffi/cpu/operations.h"
#include "xla_ffi/cpu/plan/partition.h"
#include "xla_ffi/cpu/runtime/isa.h"
#include "xla_ffi/cpu/runtime/memory.h"

namespace jaxops::cpu {
namespace {

// Each vector of an edge array misses the cache.
constexpr int64_t kCostPerVector = 8;

// The hardware prefetcher follows a longer row by itself.
constexpr int64_t kMaxPrefetchBytes = 512;

// A cotangent of this size is written past the caches, so that its lines are not read first.
constexpr int64_t kMinStreamedBytes = 8 << 20;

// Two kernels alternate after about this many entries, while the rows that both read are cached.
constexpr int64_t kFusedEntryCount = 64;

// The validated indices of a block.
struct BlockIndices {
  int64_t *rows, *columns, *slots;  // Of each entry.
  int64_t *group_rows, *group_starts;

  static constexpr int64_t CountWords(int64_t entry_count) {
    return 3 * (entry_count + kMessagePrefetchDistance) + 2 * (kMaxBlockRows + 1);
  }

  BlockIndices(int64_t* words, int64_t entry_count)
      : rows(words),
        columns(rows + entry_count + kMessagePrefetchDistance),
        slots(columns + entry_count + kMessagePrefetchDistance),
        group_rows(slots + entry_count + kMessagePrefetchDistance),
        group_starts(group_rows + kMaxBlockRows + 1) {}

  // Returns whether all indices are in range.
  template <class Index>
  bool Stage(const CompressedIndex<Index>& index, const Block& block) const {
    const int64_t first = block.first_entry, count = block.entry_count;
    bool is_invalid = false;
    for (int64_t e = 0; e < count; ++e) {
      columns[e] = index.indices[first + e];
      slots[e] = index.value_indices ? index.value_indices[first + e] : first + e;
      is_invalid |= (uint64_t(columns[e]) >= uint64_t(index.column_count)) |
                    (uint64_t(slots[e]) >= uint64_t(index.capacity));
    }
    std::fill_n(columns + count, kMessagePrefetchDistance, 0);
    std::fill_n(slots + count, kMessagePrefetchDistance, 0);
    group_starts[0] = 0;
    for (int64_t r = 0; r < block.row_count; ++r) {
      group_rows[r] = block.first_row + r;
      group_starts[r + 1] =
          std::clamp<int64_t>(index.indptr[group_rows[r] + 1] - first, group_starts[r], count);
      std::fill(rows + group_starts[r], rows + group_starts[r + 1], group_rows[r]);
    }
    return !is_invalid;
  }

  const int64_t* Select(Domain domain) const {
    const int64_t* const by_domain[] = {nullptr, rows, columns, slots};
    return by_domain[static_cast<int>(domain)];
  }
};

struct IndexBuffer {
  int64_t words[BlockIndices::CountWords(kMaxBlockEntries)];
};

// A MessageProduct with its kernel, and the offsets of its vectors.
class PlannedProduct {
 public:
  PlannedProduct(const MessageProduct& product, bool prefetches_left)
      : product_(product),
        prefetches_left_(prefetches_left),
        kernel_(SelectMessageKernel(product)),
        outputs_(ListOffsets(false)),
        summands_(ListOffsets(true)) {}

  MessageBlock MakeBlock(const BlockIndices& indices, int64_t first_entry) const {
    const auto make_rows = [&](const FeatureArray& array, DType dtype, bool prefetches = true) {
      const int64_t stride = array.width * GetByteWidth(dtype);
      const bool is_indirect = array.domain == Domain::kColumn || array.domain == Domain::kSlot;
      return IndexedRows{array.buffer.data, stride, indices.Select(array.domain),
                         prefetches && is_indirect ? std::min(stride, kMaxPrefetchBytes) : 0,
                         array.strides[kInnerAxis] == 0};
    };
    const bool is_by_row = product_.out.domain == Domain::kRow;
    IndexedRows out = make_rows(product_.out, product_.out_dtype);
    if (is_by_row) out.indices = indices.group_rows;
    return {make_rows(product_.left, product_.dtype, prefetches_left_),
            make_rows(product_.right, product_.dtype),
            make_rows(product_.selection, DType::kS32),
            out,
            indices.slots,
            is_by_row || product_.is_softmax ? indices.group_starts : nullptr,
            outputs_.data(),
            std::ssize(outputs_),
            summands_.data(),
            std::ssize(summands_),
            product_.is_add,
            product_.out_dtype == product_.dtype,
            product_.reduction == Reduction::kMax,
            first_entry,
            reinterpret_cast<int32_t*>(product_.arg_indices.data),
            product_.out.width};
  }

  const MessageKernel& kernel() const { return kernel_; }

  void Run(const MessageBlock& block, int64_t first_group, int64_t end_group) const {
    kernel_.run(block, first_group, end_group);
  }

  int64_t GetCostPerEntry() const {
    const int64_t* const sizes = product_.sizes;
    return kCostPerVector * CeilDiv(sizes[0] * sizes[1] * sizes[2], kernel_.lanes);
  }

 private:
  // Enumerates the summed axes, or the others. The last vector along the inner axis ends at the end
  // of that axis, and may overlap the previous one.
  std::vector<FeatureOffsets> ListOffsets(bool lists_summed_axes) const {
    if (product_.out.width == 0) return {};
    std::vector<FeatureOffsets> offsets = {{}};
    for (int axis = 0; axis < kFeatureRank; ++axis) {
      if ((product_.out.strides[axis] == 0) != lists_summed_axes) continue;
      const int64_t size = product_.sizes[axis], step = axis == kInnerAxis ? kernel_.lanes : 1;
      std::vector<FeatureOffsets> expanded;
      for (const FeatureOffsets& outer : offsets) {
        for (int64_t start = 0; start < size; start += step) {
          const int64_t i = std::min(start, std::max<int64_t>(size - step, 0));
          expanded.push_back({outer.left + i * product_.left.strides[axis],
                              outer.right + i * product_.right.strides[axis],
                              outer.selection + i * product_.selection.strides[axis],
                              outer.out + i * product_.out.strides[axis], start - i});
        }
      }
      offsets = std::move(expanded);
    }
    return offsets;
  }

  const MessageProduct& product_;
  const bool prefetches_left_;
  const MessageKernel kernel_;
  const std::vector<FeatureOffsets> outputs_, summands_;
};

class MessagePass {
 public:
  MessagePass(const MessageProducts& products, int64_t capacity) {
    if (products.HasRowProduct()) by_row_.emplace(products.by_row, true);
    if (products.HasSlotProduct()) by_slot_.emplace(products.by_slot, !by_row_);
    is_softmax_ = products.by_slot.is_softmax;
    is_fused_ =
        products.IsPullback() && by_row_->kernel().run_pullback && by_slot_->kernel().run_pullback;
    const FeatureArray& out = products.by_slot.out;
    const int64_t row_bytes = out.width * GetByteWidth(products.by_slot.out_dtype);
    is_streamed_ = capacity * row_bytes >= kMinStreamedBytes && row_bytes % kCacheLineBytes == 0 &&
                   reinterpret_cast<uintptr_t>(out.buffer.data) % kCacheLineBytes == 0;
  }

  int64_t GetCostPerEntry() const {
    return 1 + (by_row_ ? by_row_->GetCostPerEntry() : 0) +
           (by_slot_ ? by_slot_->GetCostPerEntry() : 0);
  }

  template <class Index>
  bool ProcessBlock(const CompressedIndex<Index>& index, Block block) const {
    if (!block.is_row_segment || !(by_row_ || is_softmax_)) {
      return StageAndRun(index, block, GetThreadLocalBuffer<IndexBuffer>().words);
    }
    // The first segment of a long row stands for the whole row.
    if (block.first_entry > index.indptr[block.first_row]) return true;
    block.entry_count = index.indptr[block.first_row + 1] - block.first_entry;
    const Scratch scratch(BlockIndices::CountWords(block.entry_count) * sizeof(int64_t));
    return StageAndRun(index, block, reinterpret_cast<int64_t*>(scratch.get()));
  }

 private:
  template <class Index>
  bool StageAndRun(const CompressedIndex<Index>& index, const Block& block, int64_t* words) const {
    const BlockIndices indices(words, block.entry_count);
    if (!indices.Stage(index, block)) return false;
    RunKernels(indices, block);
    return true;
  }

  void RunKernels(const BlockIndices& indices, const Block& block) const {
    if (!by_slot_) {
      return by_row_->Run(by_row_->MakeBlock(indices, block.first_entry), 0, block.row_count);
    }
    const MessageBlock slot_block = by_slot_->MakeBlock(indices, block.first_entry);
    if (!by_row_)
      return by_slot_->Run(slot_block, 0, is_softmax_ ? block.row_count : block.entry_count);
    const MessageBlock row_block = by_row_->MakeBlock(indices, block.first_entry);
    if (is_fused_) {
      return by_row_->kernel().run_pullback(row_block, slot_block, block.row_count, is_streamed_);
    }
    const int64_t* const starts = indices.group_starts;
    for (int64_t first = 0, end = 0; first < block.row_count; first = end) {
      while (end < block.row_count && starts[end] - starts[first] < kFusedEntryCount) ++end;
      by_row_->Run(row_block, first, end);
      by_slot_->Run(slot_block, starts[first], starts[end]);
    }
  }

  std::optional<PlannedProduct> by_row_, by_slot_;
  bool is_softmax_, is_fused_, is_streamed_;
};

// Returns whether every slot of the padding was in range.
template <class Index>
bool ClearPadding(const CompressedIndex<Index>& index, const MessageProduct& product) {
  const int64_t row_bytes = product.out.width * GetByteWidth(product.out_dtype);
  for (int64_t entry = index.nnz(); entry < index.capacity; ++entry) {
    const int64_t slot = index.value_indices ? index.value_indices[entry] : entry;
    if (slot < 0 || slot >= index.capacity) return false;
    std::fill_n(product.out.buffer.data + slot * row_bytes, row_bytes, std::byte{0});
  }
  return true;
}

}  // namespace

template <class Index>
bool PassMessages(const MessageProblem<Index>& problem, const Executor& executor) {
  const CompressedIndex<Index>& index = problem.csr_index;
  if (!HasValidIndptrEnds(index)) return false;
  if (problem.HasSlotProduct() && !ClearPadding(index, problem.by_slot)) return false;
  const MessagePass pass(problem, index.capacity);
  const int64_t cost = pass.GetCostPerEntry() * GetTraversalCost(index.row_count, index.nnz());
  const int64_t chunk_count = CountChunks(cost);
  return ParallelFor(executor, chunk_count, cost, [&](int64_t task) {
    const auto chunk = FindChunk(index, chunk_count, task);
    return chunk && ForEachBlock(index, *chunk, kMaxBlockRows, [&](const Block& block) {
             return pass.ProcessBlock(index, block);
           });
  });
}

template bool PassMessages(const MessageProblem<int32_t>&, const Executor&);
template bool PassMessages(const MessageProblem<int64_t>&, const Executor&);

}  // namespace jaxops::cpu
