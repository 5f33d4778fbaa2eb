// The sums, maxima and minima of message passing.
#include <algorithm>
#include <stdexcept>
#include <string>

#include "xla_ffi/cuda/message_traversal.cuh"
#include "xla_ffi/cuda/minmax_reducer.cuh"

namespace jaxops::cuda {
namespace {

// The entries whose loads overlap. Half precision has twice the accumulators for each.
template <int V>
constexpr int kEntryCount = V > 4 ? 2 : 4;

// A result with a row for each slot. If the inner axis is summed, a vector gives one element.
template <class T, int V>
struct EdgeOutput {
  BatchedPointer<std::byte> data;
  uint32_t width, output_length;
  bool is_rounded;

  EdgeOutput(const BatchSlice& slice, const MessageProduct& product)
      : data(slice.Select<std::byte>(product.out.buffer)),
        width(product.out.width),
        output_length(product.out.strides[kInnerAxis] == 0 ? 1 : V),
        is_rounded(product.out_dtype == product.dtype) {}

  __device__ void Store(const SumVector<T, V>& vector, uint64_t slot, uint32_t offset) const {
    if (output_length == V) return StoreVector(vector, slot * width + offset);
    SumVector<T, 1> sum = {};
#pragma unroll
    for (int i = 0; i < V; ++i) sum[0] += vector[i];
    StoreVector(sum, slot * width + offset);
  }

 private:
  template <class Sum, int N>
  __device__ void StoreVector(const AlignedVector<Sum, N>& vector, uint64_t offset) const {
    if (sizeof(T) == 2 && is_rounded) {
      return StoreStreaming(reinterpret_cast<AlignedVector<T, N>*>(data.Get() + offset * sizeof(T)),
                            vector.template Convert<T>());
    }
    StoreStreaming(reinterpret_cast<AlignedVector<Sum, N>*>(data.Get() + offset * sizeof(Sum)),
                   vector);
  }
};

// Computes both products of a segment, so that the second reads the rows of the first from the
// cache. An absent product has no outputs.
template <class T, int V>
struct MessageSumOp {
  using Message = SumVector<T, V>;
  static constexpr KernelPolicy kPolicy = {128, false};
  static constexpr int kCount = kEntryCount<V>;

  MessageReader<T, V> row_reader, slot_reader;
  RowOutput<SumReducer<T, V>> row_output;
  EdgeOutput<T, V> edge_output;

  __device__ void Process(auto& subwarp) const {
    if (!subwarp.is_active) return;
    CheckSegment(subwarp);
    ForEachOutput(subwarp, row_output.vector_count, [&](uint32_t i) { SumByRow(subwarp, i); });
    ForEachOutput(subwarp, edge_output.width / edge_output.output_length,
                  [&](uint32_t i) { StoreBySlot(subwarp, i * edge_output.output_length); });
  }

  __device__ void SumByRow(auto& subwarp, uint32_t vector_index) const {
    const FeatureIndex index = row_reader.Unflatten(vector_index * V);
    Message total = {};
    ForEachEntryGroup<kCount>(subwarp, [&](const auto& entries, int) {
      row_reader.ForEachMessage(entries, index, [&](int, const Message& message) {
        total = row_output.reducer.Combine(total, message);
      });
    });
    row_output.Store(total, subwarp.segment, vector_index);
  }

  __device__ void StoreBySlot(auto& subwarp, uint32_t offset) const {
    const FeatureIndex index = slot_reader.Unflatten(offset);
    ForEachEntryGroup<kCount>(subwarp, [&](const auto& entries, int) {
      Message totals[kCount];
      // Only -0 is the identity of addition.
#pragma unroll
      for (int i = 0; i < kCount * V; ++i) totals[i / V][i % V] = -0.0f;
      slot_reader.ForEachMessage(entries, index, [&](int u, const Message& message) {
        totals[u] = row_output.reducer.Combine(totals[u], message);
      });
#pragma unroll
      for (int u = 0; u < kCount; ++u) {
        if (entries[u].is_active) edge_output.Store(totals[u], entries[u].slot, offset);
      }
    });
  }
};

template <class T, int V>
struct MessageMinMaxOp {
  static constexpr KernelPolicy kPolicy = {128, false};

  MessageReader<T, V> reader;
  RowOutput<MinMaxReducer<T, V>> row_output;

  __device__ void Process(auto& subwarp) const {
    if (!subwarp.is_active) return;
    CheckSegment(subwarp);
    ForEachOutput(subwarp, row_output.vector_count, [&](uint32_t vector_index) {
      const FeatureIndex index = reader.Unflatten(vector_index * V);
      typename MinMaxReducer<T, V>::State state = {};
      ForEachEntryGroup<kEntryCount<V>>(subwarp, [&](const auto& entries, int first) {
        reader.ComputeMessages(entries, index, [&](int u, const SumVector<T, V>& message) {
          if (!entries[u].is_active) return;
          const int32_t ordinal = subwarp.GetOrdinal(first + u);
#pragma unroll
          for (int i = 0; i < V; ++i) {
            state[i].Append({message[i], ordinal}, row_output.reducer.reduction);
          }
        });
      });
      row_output.Store(state, subwarp.segment, vector_index);
    });
  }
};

// A row of `out` has `word_count` words.
__global__ void ClearEdgePaddingKernel(BatchedPointer<ScheduleHeader> header, Pattern pattern,
                                       FailureFlag flag, BatchedPointer<uint16_t> out,
                                       int64_t word_count) {
  if (header.Get()->has_invalid_indptr) return;
  const uint64_t nnz = header.Get()->nnz;
  ForEachInPlane((pattern.capacity - nnz) * word_count, [&](int64_t flat) {
    const BatchIndex position(flat, word_count);
    const uint64_t slot = pattern.LoadSlot(nnz + position.batch_index);
    if (slot >= pattern.capacity) return flag.Raise();
    out.Get()[slot * word_count + position.index] = 0;
  });
}

void RequireSmallRows(const MessageProduct& product) {
  const int64_t size = product.sizes[0] * product.sizes[1] * product.sizes[2];
  if (size <= kMaxDimension) return;
  throw std::invalid_argument("on a GPU, expected a message of under 2**31 elements, got " +
                              std::to_string(size));
}

// A partial result is a vector of the result, so a row product that sums lanes takes scalars.
int SelectVectorLength(const MessageProducts& products) {
  const int length = kVectorBytes / GetByteWidth(products.GetFirst().dtype);
  const auto is_divisible = [&](const MessageProduct& product) {
    return product.sizes[kInnerAxis] % length == 0;
  };
  if (products.HasSlotProduct() && !is_divisible(products.by_slot)) return 1;
  if (!products.HasRowProduct()) return length;
  return is_divisible(products.by_row) && products.by_row.out.strides[kInnerAxis] != 0 ? length : 1;
}

// The fields that the reducers read.
SpmmCall MakeRowCall(const MessageCall& call) {
  const MessageProduct& product = call.products.by_row;
  SpmmCall row_call{
      {call, product.out.width, product.dtype, product.out_dtype, product.out.buffer}, {}, {}};
  row_call.reduction = product.reduction;
  row_call.arg_indices = product.arg_indices;
  return row_call;
}

template <class T, int V>
void LaunchProducts(const MessageCall& call, const ScheduledContext& unadjusted_context) {
  const MessageProduct &by_row = call.products.by_row, &by_slot = call.products.by_slot;
  const ScheduledContext context = AdjustPlan(unadjusted_context, call.products.GetFirst(), V);
  const bool is_sum = by_row.reduction == Reduction::kSum;
  const Scheduler scheduler(call, context, {by_row.out.buffer, by_row.out_dtype},
                            is_sum ? ResultBuffer{by_slot.out.buffer, by_slot.out_dtype}
                                   : ResultBuffer{by_row.arg_indices, DType::kS32});
  const Workspace& workspace = scheduler.workspace();
  const SpmmCall row_call = MakeRowCall(call);
  ForEachSlice(call.batch, [&](const BatchSlice& slice) {
    if (!is_sum) {
      return scheduler.Run(
          slice,
          MessageMinMaxOp<T, V>{{slice, by_row}, {{row_call, slice}, workspace, context.plan}});
    }
    if (call.products.HasSlotProduct()) ClearEdgePadding(call, context, slice, workspace.flag);
    MessageSumOp<T, V> op{{slice, by_row},
                          {slice, by_slot},
                          {{row_call, slice}, workspace, context.plan},
                          {slice, by_slot}};
    if (!call.products.HasRowProduct()) op.row_output.vector_count = 0;
    scheduler.Run(slice, op);
  });
}

}  // namespace

void ClearEdgePadding(const MessageCall& call, const ScheduledContext& context,
                      const BatchSlice& slice, const FailureFlag& flag) {
  // The amount of padding is known only on the device, and is usually small.
  constexpr int64_t kMaxThreadCount = 512 * kMaxBlockSize;
  const MessageProduct& product = call.products.by_slot;
  const int64_t word_count = product.out.width * GetByteWidth(product.out_dtype) / sizeof(uint16_t);
  Grid grid = MakeStridedGrid(std::min(call.capacity * word_count, kMaxThreadCount / slice.size));
  grid.block_counts.z = slice.size;
  LaunchKernel(context.stream, grid, ClearEdgePaddingKernel,
               slice.Select<ScheduleHeader>(context.schedule), Pattern(call, slice), flag,
               slice.Select<uint16_t>(product.out.buffer), word_count);
}

void PassMessages(const MessageCall& call, const ScheduledContext& context) {
  RequireSmallRows(call.products.by_row);
  RequireSmallRows(call.products.by_slot);
  DispatchDType(context.plan.size.dtype, [&]<class T>() {
    if constexpr (RealFloating<T>) {
      if (SelectVectorLength(call.products) == 1) return LaunchProducts<T, 1>(call, context);
      LaunchProducts<T, kVectorBytes / sizeof(T)>(call, context);
    }
  });
}

}  // namespace jaxops::cuda
