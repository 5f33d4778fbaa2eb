// Computes the messages of a MessageProduct, V features at a time.
#pragma once

#include <cstdint>

#include "xla_ffi/common/messages.h"
#include "xla_ffi/cuda/outputs.cuh"

namespace jaxops::cuda {

struct MessageEntry {
  uint64_t slot;
  uint32_t row, column;
  bool is_active;  // The entry is stored, and its indices are valid.
};

// A position along each feature axis.
struct FeatureIndex {
  uint32_t axes[kFeatureRank];
};

template <class T>
class FeatureReader {
 public:
  FeatureReader(const BatchSlice& slice, const FeatureArray& array)
      : data_(slice.Select<const T>(array.buffer)), domain_(array.domain), width_(array.width) {
    for (int axis = 0; axis < kFeatureRank; ++axis) strides_[axis] = array.strides[axis];
  }

  __device__ bool IsPresent() const { return domain_ != Domain::kAbsent; }

  // Gives zeros for an inactive entry.
  template <int V>
  __device__ AlignedVector<T, V> Load(const MessageEntry& entry, const FeatureIndex& index) const {
    const uint64_t row = domain_ == Domain::kSlot  ? entry.slot
                         : domain_ == Domain::kRow ? entry.row
                                                   : entry.column;
    uint32_t offset = 0;
#pragma unroll
    for (int axis = 0; axis < kFeatureRank; ++axis) offset += index.axes[axis] * strides_[axis];
    const T* const source = data_.Get() + row * width_ + offset;
    if (V == 1 || strides_[kInnerAxis] != 0) {
      return LoadReadOnly(reinterpret_cast<const AlignedVector<T, V>*>(source), entry.is_active);
    }
    const T element = LoadReadOnly(source, entry.is_active);
    AlignedVector<T, V> vector;
#pragma unroll
    for (int i = 0; i < V; ++i) vector[i] = element;
    return vector;
  }

 private:
  BatchedPointer<const T> data_;
  Domain domain_;
  uint32_t width_, strides_[kFeatureRank];
};

// V must divide the inner axis.
template <class T, int V>
class MessageReader {
 public:
  using Message = SumVector<T, V>;

  MessageReader(const BatchSlice& slice, const MessageProduct& product)
      : left_(slice, product.left),
        right_(slice, product.right),
        selection_(slice, product.selection),
        is_add_(product.is_add) {
    for (int axis = 0; axis < kFeatureRank; ++axis) {
      const bool is_summed = product.out.strides[axis] == 0;
      output_sizes_[axis] = is_summed ? 1 : product.sizes[axis];
      summed_sizes_[axis] = is_summed ? product.sizes[axis] : 1;
    }
  }

  // The first of the features that are reduced to element `offset` of a row of the result.
  __device__ FeatureIndex Unflatten(uint32_t offset) const {
    const uint32_t outer = offset / output_sizes_[2];
    return {{outer / output_sizes_[1], outer % output_sizes_[1], offset % output_sizes_[2]}};
  }

  // Calls consume(u, message) for each entry u, and each vector along the summed axes from `first`.
  template <int kCount>
  __device__ void ForEachMessage(const MessageEntry (&entries)[kCount], const FeatureIndex& first,
                                 const auto& consume) const {
#pragma unroll 1
    for (uint32_t i = 0; i < summed_sizes_[0]; ++i) {
#pragma unroll 1
      for (uint32_t j = 0; j < summed_sizes_[1]; ++j) {
#pragma unroll 1
        for (uint32_t k = 0; k < summed_sizes_[2]; k += V) {
          ComputeMessages(entries, {{first.axes[0] + i, first.axes[1] + j, first.axes[2] + k}},
                          consume);
        }
      }
    }
  }

  // Issues the loads of all entries before it uses any. An inactive entry gives zeros.
  template <int kCount>
  __device__ void ComputeMessages(const MessageEntry (&entries)[kCount], const FeatureIndex& index,
                                  const auto& consume) const {
    AlignedVector<T, V> left[kCount], right[kCount] = {};
#pragma unroll
    for (int u = 0; u < kCount; ++u) left[u] = left_.template Load<V>(entries[u], index);
    if (right_.IsPresent()) {
#pragma unroll
      for (int u = 0; u < kCount; ++u) right[u] = right_.template Load<V>(entries[u], index);
    }
#pragma unroll
    for (int u = 0; u < kCount; ++u) {
      Message message = left[u].template Convert<AccumulatorType<T>>();
      if (right_.IsPresent()) {
#pragma unroll
        for (int i = 0; i < V; ++i) {
          const auto operand = ToAccumulator(right[u][i]);
          message[i] = is_add_ ? message[i] + operand : message[i] * operand;
        }
      }
      if (selection_.IsPresent()) {
        const auto selected = selection_.template Load<V>(entries[u], index);
#pragma unroll
        for (int i = 0; i < V; ++i) {
          if (selected[i] != int32_t(entries[u].slot + 1)) message[i] = 0;
        }
      }
      consume(u, message);
    }
  }

 private:
  FeatureReader<T> left_, right_;
  FeatureReader<int32_t> selection_;
  uint32_t output_sizes_[kFeatureRank], summed_sizes_[kFeatureRank];
  bool is_add_;
};

}  // namespace jaxops::cuda
