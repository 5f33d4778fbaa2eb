// Builds compressed indices with one stable radix sort of the whole batch. A slot's key is its
// batch index and then its group, where padding is one more group after the last.
#include <algorithm>
#include <bit>
#include <cub/device/device_radix_sort.cuh>

#include "xla_ffi/cuda/checks.cuh"

namespace jaxops::cuda {
namespace {

// A source provides the entries to sort. GetGroup validates a slot and returns its group, and
// GetMinorIndex returns the value to store in `indices`.
struct CooSource {
  CompressCall call;

  __host__ __device__ int64_t GetGroupCount() const {
    return call.by_column ? call.column_count : call.row_count;
  }

  __device__ void CheckStructure(const IndexChecker&) const {}

  __device__ int64_t GetGroup(const IndexChecker& checker, int64_t batch_index,
                              int64_t slot) const {
    const Coordinates<void> coordinates = call.GetProblem<void>(batch_index);
    if (!coordinates.mask[slot]) return GetGroupCount();
    const IndexCheck row =
        CheckIndex(IndexArray::kRow, Indices::Make(call, coordinates.row), slot, call.row_count);
    const IndexCheck col =
        CheckIndex(IndexArray::kCol, Indices::Make(call, coordinates.col), slot, call.column_count);
    if (!checker.Require(row) || !checker.Require(col)) return GetGroupCount();
    return call.by_column ? col.value : row.value;
  }

  __device__ int64_t GetMinorIndex(int64_t batch_index, int64_t slot) const {
    return Indices::Make(
        call, call.batch.GetData(call.by_column ? call.row : call.col, batch_index))[slot];
  }
};

struct TransposeSource {
  TransposeCall call;

  __host__ __device__ int64_t GetGroupCount() const { return call.column_count; }

  __device__ void CheckStructure(const IndexChecker& checker) const {
    ForEachInGrid(call.batch.size * (call.row_count + 1), [&](int64_t flat) {
      const auto [batch_index, row] = BatchIndex(flat, call.row_count + 1);
      checker.Require(CheckIndptr(GetIndptr(batch_index), row, call.capacity));
    });
  }

  __device__ int64_t GetGroup(const IndexChecker& checker, int64_t batch_index,
                              int64_t slot) const {
    if (slot >= GetIndptr(batch_index)[call.row_count]) return GetGroupCount();
    const auto indices =
        Indices::Make(call, call.batch.GetData(call.csr_index.indices, batch_index));
    const IndexCheck column = CheckIndex(IndexArray::kIndices, indices, slot, call.column_count);
    return checker.Require(column) ? column.value : GetGroupCount();
  }

  __device__ int64_t GetMinorIndex(int64_t batch_index, int64_t slot) const {
    const Indices indptr = GetIndptr(batch_index);
    return BinarySearchLast(0, call.row_count, [&](int64_t row) { return indptr[row] <= slot; });
  }

  __device__ Indices GetIndptr(int64_t batch_index) const {
    return Indices::Make(call, call.batch.GetData(call.csr_index.indptr, batch_index));
  }
};

struct PoisonTargets {
  PoisonTarget indptr, indices, value_indices;
};

template <class Word, class Source>
__global__ void MakeKeysKernel(const __grid_constant__ Source source, const IndexChecker checker,
                               Word* keys, Word* slots) {
  source.CheckStructure(checker);
  ForEachInGrid(source.call.batch.size * source.call.capacity, [&](int64_t flat) {
    const auto [batch_index, slot] = BatchIndex(flat, source.call.capacity);
    keys[flat] =
        batch_index * (source.GetGroupCount() + 1) + source.GetGroup(checker, batch_index, slot);
    slots[flat] = slot;
  });
}

template <class Word, class Source>
__global__ void WriteIndexKernel(const __grid_constant__ Source source, const IndexChecker checker,
                                 const PoisonTargets poison, const Word* keys, const Word* slots) {
  const auto& call = source.call;
  if (*checker.failed) {
    poison.indptr.Fill();
    poison.indices.Fill();
    return poison.value_indices.Fill();
  }
  const auto store = [&](const BatchedBuffer& array, int64_t flat, int64_t value) {
    call.index_dtype == DType::kS64 ? void(reinterpret_cast<int64_t*>(array.data)[flat] = value)
                                    : void(reinterpret_cast<int32_t*>(array.data)[flat] = value);
  };
  const int64_t keys_per_element = source.GetGroupCount() + 1;
  ForEachInGrid(call.batch.size * call.capacity, [&](int64_t flat) {
    const int64_t batch_index = BatchIndex(flat, call.capacity).batch_index;
    const bool is_padding =
        int64_t(keys[flat]) - batch_index * keys_per_element == source.GetGroupCount();
    store(call.out.indices, flat, is_padding ? 0 : source.GetMinorIndex(batch_index, slots[flat]));
    store(call.out.value_indices, flat, slots[flat]);
  });
  ForEachInGrid(call.batch.size * keys_per_element, [&](int64_t key) {
    const Word* element_keys = keys + BatchIndex(key, keys_per_element).batch_index * call.capacity;
    const auto are_all_lower = [&](int64_t count) {
      return int64_t(element_keys[count - 1]) < key;
    };
    store(call.out.indptr, key, BinarySearchLast(0, call.capacity, are_all_lower));
  });
}

template <class Word>
struct SortBuffers {
  SortBuffers(int64_t count, Arena& arena)
      : failed(arena.Allocate<int32_t>(1)),
        keys{arena.Allocate<Word>(count), arena.Allocate<Word>(count)},
        slots{arena.Allocate<Word>(count), arena.Allocate<Word>(count)},
        // CUB reports its scratch size only on a machine with a GPU. It is under half of this.
        temporary_bytes(2 * count + (1 << 20)),
        temporary(arena.Allocate<std::byte>(temporary_bytes)) {}

  int32_t* failed;
  cub::DoubleBuffer<Word> keys, slots;
  size_t temporary_bytes;
  std::byte* temporary;
};

// Calls f with a value of the narrowest type that holds every key and slot.
template <class F>
void DispatchWordType(int64_t batch_size, int64_t group_count, int64_t index_bytes, const F& f) {
  index_bytes == 4 && batch_size*(group_count + 1) <= UINT32_MAX ? f(uint32_t{}) : f(uint64_t{});
}

template <class Source>
void BuildIndex(const Source& source, const LaunchContext& context) {
  const int64_t batch_size = source.call.batch.size;
  if (batch_size == 0) return;
  const int64_t count = batch_size * source.call.capacity;
  const uint64_t key_count = batch_size * (source.GetGroupCount() + 1);
  const Grid grid = MakeStridedGrid(std::max<int64_t>(count, key_count));

  const auto& call = source.call;
  const PoisonTargets poison{{call.batch, call.out.indptr, call.index_dtype},
                             {call.batch, call.out.indices, call.index_dtype},
                             {call.batch, call.out.value_indices, call.index_dtype}};

  DispatchWordType(
      batch_size, source.GetGroupCount(), GetByteWidth(source.call.index_dtype),
      [&]<class Word>(Word) {
        Arena arena(context);
        SortBuffers<Word> buffers(count, arena);
        const IndexChecker checker{buffers.failed, context.recorder};
        ThrowIfFailed(cudaMemsetAsync(checker.failed, 0, sizeof(*checker.failed), context.stream));
        LaunchKernel(context.stream, grid, MakeKeysKernel<Word, Source>, source, checker,
                     buffers.keys.Current(), buffers.slots.Current());
        ThrowIfFailed(cub::DeviceRadixSort::SortPairs(
            buffers.temporary, buffers.temporary_bytes, buffers.keys, buffers.slots, count, 0,
            std::bit_width(key_count - 1), context.stream));
        LaunchKernel(context.stream, grid, WriteIndexKernel<Word, Source>, source, checker, poison,
                     buffers.keys.Current(), buffers.slots.Current());
      });
}

}  // namespace

int64_t GetSortScratchBytes(int64_t batch_size, int64_t group_count, int64_t capacity,
                            int64_t index_bytes) {
  Arena counter;
  DispatchWordType(batch_size, group_count, index_bytes,
                   [&]<class Word>(Word) { SortBuffers<Word>(batch_size * capacity, counter); });
  return counter.used_bytes();
}

void Compress(const CompressCall& call, const LaunchContext& context) {
  BuildIndex(CooSource{call}, context);
}

void Transpose(const TransposeCall& call, const LaunchContext& context) {
  BuildIndex(TransposeSource{call}, context);
}

}  // namespace jaxops::cuda
