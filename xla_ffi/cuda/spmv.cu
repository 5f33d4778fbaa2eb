// A sparse matrix times one column.
#include "xla_ffi/cuda/narrow.cuh"
#include "xla_ffi/cuda/spmm.cuh"

namespace jaxops::cuda {
namespace {

// Entries in one vector load of int32 indices.
constexpr int kGroupSize = kVectorBytes / sizeof(uint32_t);

template <class T>
__device__ AlignedVector<T, kGroupSize> LoadGroup(const T* source) {
  return LoadReadOnly(reinterpret_cast<const AlignedVector<T, kGroupSize>*>(source));
}

// For int32 indices and values in their order. A lane loads an aligned group of entries at once,
// and masks those of other segments.
template <class T>
struct ContiguousSpmvOp : SpmmOp<T, 1> {
  using Sum = AccumulatorType<T>;
  static constexpr KernelPolicy kPolicy = kNarrowPolicy<T>;

  __device__ void Process(auto& subwarp) const {
    const Pattern& pattern = subwarp.traversal.pattern;
    const uint32_t lane_count = subwarp.traversal.lane_count;
    const uint32_t begin = subwarp.GetIndex(0), end = begin + subwarp.segment.GetLength();
    // The arrays may end within a group, whose entries are then loaded one at a time.
    const uint32_t last_group = uint32_t(pattern.capacity) / kGroupSize * kGroupSize;
    const uint32_t grouped_end = max(begin, min(end, last_group));
    const uint32_t* const indices = pattern.indices.Get();
    const T* const values = this->values.data.Get();
    const T* const x = reinterpret_cast<const T*>(this->b.data.Get());
    const auto gather = [&](uint32_t column, bool is_stored) {
      return LoadReadOnly(x + column, subwarp.CheckColumn(column, is_stored));
    };

    Sum sum = {};
#pragma unroll 1
    for (uint32_t first = (begin / kGroupSize + subwarp.lane) * kGroupSize;
         first < min(end, last_group); first += lane_count * kGroupSize) {
      const auto columns = LoadGroup(indices + first);
      const auto factors = LoadGroup(values + first);
      const auto is_stored = [&](int i) { return first + i - begin < grouped_end - begin; };
      T operands[kGroupSize];
#pragma unroll
      for (int i = 0; i < kGroupSize; ++i) operands[i] = gather(columns[i], is_stored(i));
#pragma unroll
      for (int i = 0; i < kGroupSize; ++i) {
        if (is_stored(i)) sum = sum + ToAccumulator(factors[i]) * ToAccumulator(operands[i]);
      }
    }
#pragma unroll 1
    for (uint32_t index = grouped_end + subwarp.lane; index < end; index += lane_count) {
      sum = sum + ToAccumulator(values[index]) * ToAccumulator(gather(indices[index], true));
    }
    ReduceAndStore(this->row_output, subwarp, {sum});
  }
};

bool IsContiguous(const SpmmCall& call) {
  const bool is_batched =
      call.csr_index.indices.batched_dims_mask != 0 || call.values.batched_dims_mask != 0;
  return call.index_dtype == DType::kS32 && !call.csr_index.value_indices.data &&
         (!is_batched || call.capacity % kGroupSize == 0);
}

}  // namespace

void Spmv(const SpmmCall& call, const ScheduledContext& context) {
  const Scheduler scheduler(call, context, {call.out, call.out_dtype});
  DispatchDType(call.dtype, [&]<class T>() {
    ForEachSlice(call.batch, [&](const BatchSlice& slice) {
      const SpmmOp<T, 1> op(call, call.b, slice, scheduler.workspace(), context.plan);
      if (IsContiguous(call)) return scheduler.Run(slice, ContiguousSpmvOp<T>{op});
      scheduler.Run(slice, NarrowTraversal<SpmmOp<T, 1>>{op});
    });
  });
}

}  // namespace jaxops::cuda
