// Message passing. gspmm, gsddmm and their derivatives are all a MessageProduct: each entry gives a
// message from two operands, and the messages are reduced by row or stored by slot.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "xla_ffi/common/call.h"

namespace jaxops {

inline constexpr int kFeatureRank = 3;
inline constexpr int kInnerAxis = kFeatureRank - 1;

// Which of an entry's indices selects the row of an array.
enum class Domain { kAbsent, kRow, kColumn, kSlot };

// A node or edge array, whose rows have `width` features.
struct FeatureArray {
  BatchedBuffer buffer = {};
  Domain domain = Domain::kAbsent;
  int64_t width = 0;
  int64_t strides[kFeatureRank] = {};  // In elements. 0 along an axis where the array has size 1.
};

// The message is left * right, or left + right, or only left. It is summed along the axes where
// `out` has stride 0. With kMax or kMin there is no such axis, and no selection.
struct MessageProduct {
  // Of a message. Axes of size 1 come first, so that vectors lie along kInnerAxis.
  int64_t sizes[kFeatureRank];
  FeatureArray left, right;
  FeatureArray selection;  // int32. An element of a message is 0 unless this equals its slot + 1.
  FeatureArray out;        // By row or by slot. Empty rows and padding get 0.
  DType dtype;
  DType out_dtype;  // dtype or GetAccumulationDType(dtype)
  bool is_add = false;
  Reduction reduction = Reduction::kSum;
  BatchedBuffer arg_indices = {};  // For kMax and kMin: shaped like `out`, as in MinMaxState.
  // Makes `out` the softmax of `left` over each row's entries. Both are by slot, and are float32 or
  // float64 with one feature axis.
  bool is_softmax = false;
};

// One pass over the entries computes at most one product by row, and one by slot.
struct MessageProducts {
  MessageProduct by_row = {}, by_slot = {};

  bool HasRowProduct() const { return by_row.out.domain != Domain::kAbsent; }
  bool HasSlotProduct() const { return by_slot.out.domain != Domain::kAbsent; }

  // Whether these are the two cotangents of a product, which share their left operand.
  bool IsPullback() const {
    return by_row.left.buffer.data == by_slot.left.buffer.data &&
           by_row.right.domain == Domain::kSlot && by_slot.right.domain == Domain::kRow &&
           by_row.out.width == by_slot.out.width && !by_row.is_add && !by_slot.is_add;
  }

  const MessageProduct& GetFirst() const { return HasRowProduct() ? by_row : by_slot; }
};

// Each buffer's `data` points to the array of this batch element.
template <class Index>
struct MessageProblem : MessageProducts {
  CompressedIndex<Index> csr_index;
};

struct MessageCall : IndexedCall {
  MessageProducts products;

  template <class Index>
  MessageProblem<Index> GetProblem(int64_t batch_index) const {
    MessageProblem<Index> problem{products, GetCsrIndex<Index>(batch_index)};
    for (MessageProduct* product : {&problem.by_row, &problem.by_slot}) {
      for (BatchedBuffer* buffer :
           {&product->left.buffer, &product->right.buffer, &product->selection.buffer,
            &product->out.buffer, &product->arg_indices}) {
        buffer->data = batch.GetData(*buffer, batch_index);
      }
    }
    return problem;
  }
};

}  // namespace jaxops
