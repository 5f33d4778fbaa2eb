#include "xla_ffi/cpu/host_arrays.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>

#include <array>
#include <future>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "xla_ffi/cpu/algebra.h"
#include "xla_ffi/cpu/operations.h"

namespace jaxops::cpu {
namespace {

namespace nb = nanobind;

template <class T>
using Vector = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// indptr, indices and value_indices.
template <class Index>
using IndexArrays = std::array<Vector<Index>, 3>;

void RequireSize(const char* name, size_t size, size_t expected) {
  if (size == expected) return;
  throw std::invalid_argument("expected " + std::string(name) + ".size == " +
                              std::to_string(expected) + ", got " + std::to_string(size));
}

// Returns run(executor), without the GIL. XLA provides its thread pool only to handlers, so the
// executor starts its own threads.
template <class Run>
auto RunWithThreads(int64_t thread_count, const Run& run) {
  const nb::gil_scoped_release release;
  // Their destructors join the threads. Older releases of libc++ have no std::jthread.
  std::vector<std::future<void>> futures;
  const auto start_thread = [&](std::function<void()> task) {
    futures.push_back(std::async(std::launch::async, std::move(task)));
  };
  return run(Executor{thread_count, start_thread});
}

// Returns build(out_buffers, executor).
template <class Index, class Build>
bool BuildIndex(const IndexArrays<Index>& out, size_t group_count, size_t capacity,
                int64_t thread_count, const Build& build) {
  RequireSize("out[0]", out[0].size(), group_count + 1);
  RequireSize("out[1]", out[1].size(), capacity);
  RequireSize("out[2]", out[2].size(), capacity);
  const CompressedIndexBuffers<Index> buffers{out[0].data(), out[1].data(), out[2].data()};
  return RunWithThreads(thread_count,
                        [&](const Executor& executor) { return build(buffers, executor); });
}

template <class Index>
CompressedIndex<Index> MakeIndex(const Vector<const Index>& indptr,
                                 const Vector<const Index>& indices, uint32_t row_count,
                                 uint32_t column_count) {
  RequireSize("indptr", indptr.size(), size_t{row_count} + 1);
  return {row_count, column_count, int64_t(indices.size()), indptr.data(), indices.data(), nullptr};
}

template <class Index>
bool CompressArrays(Vector<const Index> row, Vector<const Index> col, Vector<const bool> mask,
                    uint32_t row_count, uint32_t column_count, IndexArrays<Index> out,
                    int64_t thread_count) {
  RequireSize("col", col.size(), row.size());
  RequireSize("mask", mask.size(), row.size());
  const Coordinates<Index> coordinates{row_count,  column_count, int64_t(row.size()),
                                       row.data(), col.data(),   mask.data()};
  return BuildIndex(out, row_count, row.size(), thread_count,
                    [&](const auto&... arguments) { return Compress(coordinates, arguments...); });
}

template <class Index>
bool TransposeArrays(Vector<const Index> indptr, Vector<const Index> indices, uint32_t row_count,
                     uint32_t column_count, IndexArrays<Index> out, int64_t thread_count) {
  const CompressedIndex<Index> index = MakeIndex(indptr, indices, row_count, column_count);
  return BuildIndex(out, column_count, indices.size(), thread_count,
                    [&](const auto&... arguments) { return Transpose(index, arguments...); });
}

template <class Index>
int64_t CountProduct(Vector<const Index> a_indptr, Vector<const Index> a_indices,
                     Vector<const Index> b_indptr, Vector<const Index> b_indices,
                     uint32_t row_count, uint32_t inner_count, uint32_t column_count,
                     int64_t thread_count) {
  const CompressedIndex<Index> a = MakeIndex(a_indptr, a_indices, row_count, inner_count);
  const CompressedIndex<Index> b = MakeIndex(b_indptr, b_indices, inner_count, column_count);
  return RunWithThreads(
      thread_count, [&](const Executor& executor) { return CountProductEntries(a, b, executor); });
}

}  // namespace

void DefineHostFunctions(nb::module_& module) {
  module.def("compress", CompressArrays<int32_t>);
  module.def("compress", CompressArrays<int64_t>);
  module.def("transpose", TransposeArrays<int32_t>);
  module.def("transpose", TransposeArrays<int64_t>);
  module.def("count_product_entries", CountProduct<int32_t>);
  module.def("count_product_entries", CountProduct<int64_t>);
}

}  // namespace jaxops::cpu
