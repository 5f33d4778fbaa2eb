// The kernel of every MessageProduct. Its options are run-time flags wherever one predictable
// branch serves several vectors, which keeps the number of instantiations small.
#pragma once

#include "xla_ffi/cpu/message_kernels.h"
#include "xla_ffi/cpu/simd/contiguous_messages.h"
#include "xla_ffi/cpu/simd/edge_softmax.h"
#include "xla_ffi/cpu/simd/element.h"
#include "xla_ffi/cpu/simd/horizontal_sum.h"
#include "xla_ffi/cpu/simd/strip.h"

namespace jaxops::cpu::JAXOPS_ISA {

enum class MessageMode { kSum, kMinMax };

template <bool kForWriting = false>
JAXOPS_INLINE void PrefetchIndexedRow(const IndexedRows& rows, int64_t position) {
  if (rows.prefetch_bytes == 0) return;
  const std::byte* const row =
      rows.data + rows.indices[position + kMessagePrefetchDistance] * rows.stride;
#pragma GCC unroll 1
  for (int64_t offset = 0; offset < rows.prefetch_bytes; offset += 64) {
    Prefetch<kForWriting>(row, offset);
  }
}

// Computes kCount outputs of one group, with vectors of N lanes.
template <class E, int N, int kCount, MessageMode kMode>
class MessageReducer {
 public:
  JAXOPS_INLINE MessageReducer(const MessageBlock& block, const FeatureOffsets* outputs)
      : block_(block), outputs_(outputs) {}

  JAXOPS_INLINE void Reduce(int64_t group, bool prefetches) const {
    const int64_t* const starts = block_.group_starts;
    const int64_t begin = starts ? starts[group] : group,
                  end = starts ? starts[group + 1] : begin + 1;
    Sums totals[kCount];
    Integers arg_indices[kCount];
    Unroll<kCount>([&](auto i) JAXOPS_LAMBDA {
      // Only -0 is the identity of addition, but an empty row gives +0.
      totals[i] = starts ? Sums{} : -Sums{};
      arg_indices[i] = Integers{};
    });
#pragma GCC unroll 1
    for (int64_t entry = begin; entry < end; ++entry) {
      if (prefetches) {
        PrefetchIndexedRow(block_.left, entry);
        PrefetchIndexedRow(block_.right, entry);
      }
      if constexpr (kMode == MessageMode::kMinMax) {
        UpdateExtrema(entry, entry == begin, totals, arg_indices);
      } else {
#pragma GCC unroll 1
        for (int64_t i = 0; i < block_.summand_count; ++i) {
          AddMessages(entry, block_.summands[i], totals);
        }
      }
    }
    StoreTotals(block_.out.indices[group], totals, arg_indices);
  }

 private:
  using Sum = typename E::Sum;
  using Sums = Vector<Sum, N>;
  using Integers = Vector<LaneIndex<Sum>, N>;
  using Offset = int64_t FeatureOffsets::*;

  template <class Element, Offset kOffset, class V>
  JAXOPS_INLINE void LoadVectors(const IndexedRows& rows, int64_t entry,
                                 const FeatureOffsets& summand, V (&vectors)[kCount]) const {
    const std::byte* const row =
        rows.data + rows.indices[entry] * rows.stride + summand.*kOffset * Element::kStoredBytes;
    const auto get_address = [&](int i) JAXOPS_LAMBDA {
      return row + outputs_[i].*kOffset * Element::kStoredBytes;
    };
    if (N > 1 && rows.is_broadcast) {
      Unroll<kCount>([&](auto i) JAXOPS_LAMBDA {
        vectors[i] = Element::template Load<1>(get_address(i)) - V{};
      });
    } else {
      Unroll<kCount>([&](auto i)
                         JAXOPS_LAMBDA { vectors[i] = Element::template Load<N>(get_address(i)); });
    }
  }

  JAXOPS_INLINE void ComputeMessages(int64_t entry, const FeatureOffsets& summand,
                                     Sums (&messages)[kCount]) const {
    LoadVectors<E, &FeatureOffsets::left>(block_.left, entry, summand, messages);
    if (!block_.right.indices) return;
    Sums right[kCount];
    LoadVectors<E, &FeatureOffsets::right>(block_.right, entry, summand, right);
    if (block_.is_add) {
      Unroll<kCount>([&](auto i) JAXOPS_LAMBDA { messages[i] += right[i]; });
    } else {
      Unroll<kCount>([&](auto i) JAXOPS_LAMBDA { messages[i] *= right[i]; });
    }
  }

  JAXOPS_INLINE void AddMessages(int64_t entry, const FeatureOffsets& summand,
                                 Sums (&totals)[kCount]) const {
    Sums messages[kCount];
    ComputeMessages(entry, summand, messages);
    if (block_.selection.indices) {
      Vector<int32_t, N> selected[kCount];
      LoadVectors<NativeElement<int32_t>, &FeatureOffsets::selection>(block_.selection, entry,
                                                                      summand, selected);
      const LaneIndex<Sum> slot_number = block_.slots[entry] + 1;
      Unroll<kCount>([&](auto i) JAXOPS_LAMBDA {
        messages[i] = Convert<LaneIndex<Sum>, N>(selected[i]) == slot_number ? messages[i] : Sums{};
      });
    }
    if (N > 1 && summand.first_lane > 0) {
      const auto is_new = MakeLaneIndices<Sum, N>() >= LaneIndex<Sum>(summand.first_lane);
      Unroll<kCount>([&](auto i) JAXOPS_LAMBDA { messages[i] = is_new ? messages[i] : Sums{}; });
    }
    Unroll<kCount>([&](auto i) JAXOPS_LAMBDA { totals[i] += messages[i]; });
  }

  // MinMaxState::Append, for each lane.
  JAXOPS_INLINE void UpdateExtrema(int64_t entry, bool is_first, Sums (&extrema)[kCount],
                                   Integers (&arg_indices)[kCount]) const {
    Sums messages[kCount];
    ComputeMessages(entry, {}, messages);
    const Integers arg_index = Integers{} + LaneIndex<Sum>(block_.first_entry + entry + 1);
    if (is_first) {
      return Unroll<kCount>(
          [&](auto i) JAXOPS_LAMBDA { extrema[i] = messages[i], arg_indices[i] = arg_index; });
    }
    const Sum sign = block_.is_max ? 1 : -1;
    Unroll<kCount>([&](auto i) JAXOPS_LAMBDA {
      const auto is_kept = (extrema[i] != extrema[i]) | (sign * messages[i] <= sign * extrema[i]);
      extrema[i] = is_kept ? extrema[i] : messages[i];
      arg_indices[i] = is_kept ? arg_indices[i] : arg_index;
    });
  }

  template <int kLanes>
  JAXOPS_INLINE void StoreVector(std::byte* row, int i, Vector<Sum, kLanes> vector) const {
    if (E::kStoredBytes != E::kSumBytes && block_.is_rounded) {
      return E::template Store<kLanes>(row + outputs_[i].out * E::kStoredBytes, vector);
    }
    StoreRaw(row + outputs_[i].out * E::kSumBytes, vector);
  }

  JAXOPS_INLINE void StoreTotals(int64_t out_index, const Sums (&totals)[kCount],
                                 const Integers (&arg_indices)[kCount]) const {
    std::byte* const row = block_.out.data + out_index * block_.out.stride;
    if (N > 1 && kMode == MessageMode::kSum && block_.out.is_broadcast) {
      return Unroll<kCount>(
          [&](auto i) JAXOPS_LAMBDA { StoreVector<1>(row, i, FoldHalves<N, 1>(totals[i])); });
    }
    Unroll<kCount>([&](auto i) JAXOPS_LAMBDA {
      StoreVector<N>(row, i, totals[i]);
      if constexpr (kMode == MessageMode::kMinMax) {
        int32_t* const target = block_.arg_indices + out_index * block_.out_width + outputs_[i].out;
        StoreRaw(reinterpret_cast<std::byte*>(target), Convert<int32_t, N>(arg_indices[i]));
      }
    });
  }

  const MessageBlock& block_;
  const FeatureOffsets* const outputs_;
};

// Takes kCount outputs at a time, so the block must have at least that many, or none. The last
// kCount may overlap the previous ones.
template <class E, int N, int kCount, MessageMode kMode>
void ReduceMessages(const MessageBlock& shared_block, int64_t first_group, int64_t end_group) {
  // A copy, since a store through std::byte* could alias the original.
  const MessageBlock block = shared_block;
  const int64_t last_output = block.output_count - kCount;
  for (int64_t group = first_group; group < end_group; ++group) {
    PrefetchIndexedRow<true>(block.out, group);
    for (int64_t output = 0; output < block.output_count; output += kCount) {
      const FeatureOffsets* outputs = block.outputs + (output < last_output ? output : last_output);
      MessageReducer<E, N, kCount, kMode>(block, outputs).Reduce(group, output == 0);
    }
  }
}

template <class E, int N, MessageMode kMode>
MessageKernel SelectOutputCount(const MessageProduct& product) {
  constexpr int kMaxCount = 4;
  const int64_t inner_size = product.out.strides[kInnerAxis] ? product.sizes[kInnerAxis] : 1;
  const int64_t output_count =
      inner_size == 0 ? 0 : product.out.width / inner_size * ((inner_size + N - 1) / N);
  if (output_count >= kMaxCount) return {N, ReduceMessages<E, N, kMaxCount, kMode>};
  return {N, ReduceMessages<E, N, 1, kMode>};
}

template <class E>
MessageKernel SelectElementKernel(const MessageProduct& product) {
  if (product.is_softmax) return SelectSoftmaxKernel<typename E::Sum>(product.out.width);
  if (const MessageKernel kernel = SelectContiguousKernel(product); kernel.run) return kernel;
  return DispatchLaneCount<1, E::kLanes>(product.sizes[kInnerAxis], [&]<int kLanes>(Int<kLanes>) {
    // To limit the build time, only float32 has each vector length from 16 bytes.
    constexpr bool kIsFloat = std::is_same_v<typename E::Stored, float>;
    constexpr int kMinLanes = 16 / E::kSumBytes;
    constexpr int N = kLanes < kMinLanes ? 1 : kIsFloat || kLanes == E::kLanes ? kLanes : kMinLanes;
    if (product.reduction != Reduction::kSum) {
      return SelectOutputCount<E, N, MessageMode::kMinMax>(product);
    }
    return SelectOutputCount<E, N, MessageMode::kSum>(product);
  });
}

}  // namespace jaxops::cpu::JAXOPS_ISA
