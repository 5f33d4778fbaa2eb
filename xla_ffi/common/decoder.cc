#include "xla_ffi/common/decoder.h"

#include <algorithm>
#include <sstream>
#include <stdexcept>

namespace jaxops {
namespace {

namespace ffi = xla::ffi;

struct DTypeInfo {
  ffi::DataType xla_dtype;
  DType dtype;
  const char* name;
};

constexpr DTypeInfo kDTypes[] = {
    {ffi::F16, DType::kF16, "float16"},   {ffi::BF16, DType::kBF16, "bfloat16"},
    {ffi::F32, DType::kF32, "float32"},   {ffi::F64, DType::kF64, "float64"},
    {ffi::C64, DType::kC64, "complex64"}, {ffi::C128, DType::kC128, "complex128"},
    {ffi::S32, DType::kS32, "int32"},     {ffi::S64, DType::kS64, "int64"},
};

std::string FormatDType(ffi::DataType dtype) {
  if (dtype == ffi::PRED) return "bool";
  const auto* const info = std::ranges::find(kDTypes, dtype, &DTypeInfo::xla_dtype);
  return info != std::end(kDTypes) ? info->name : (std::ostringstream() << dtype).str();
}

}  // namespace

std::string FormatShape(Shape shape) {
  std::string text = "(";
  for (size_t i = 0; i < shape.size(); ++i) text.append(i ? ", " : "") += std::to_string(shape[i]);
  return text + (shape.size() == 1 ? ",)" : ")");
}

void ThrowMismatch(const std::string& expected, const std::string& actual) {
  throw std::invalid_argument("expected " + expected + ", got " + actual);
}

DType GetDType(const Buffer& buffer, const char* name) {
  const auto* const info = std::ranges::find(kDTypes, buffer.element_type(), &DTypeInfo::xla_dtype);
  if (info == std::end(kDTypes)) {
    ThrowMismatch(std::string(name) + " to be floating-point, complex, int32 or int64",
                  FormatDType(buffer.element_type()));
  }
  return info->dtype;
}

Shape GetShape(const Buffer& buffer) {
  return {buffer.dimensions().begin(), buffer.dimensions().size()};
}

Shape GetBatchShape(const char* name, const Buffer& buffer, size_t core_rank) {
  const Shape shape = GetShape(buffer);
  if (shape.size() < core_rank) {
    ThrowMismatch(name + (".ndim >= " + std::to_string(core_rank)), std::to_string(shape.size()));
  }
  return shape.first(shape.size() - core_rank);
}

int64_t GetDimension(const char* name, const Buffer& buffer, int axis) {
  return GetShape(buffer)[GetBatchShape(name, buffer, -axis).size()];
}

void RequireCount(const char* name, size_t actual, size_t expected) {
  if (actual != expected) {
    ThrowMismatch(std::to_string(expected) + " " + name, std::to_string(actual));
  }
}

void RequireDType(const char* name, const Buffer& buffer,
                  std::initializer_list<ffi::DataType> dtypes) {
  if (std::ranges::count(dtypes, buffer.element_type()) > 0) return;
  std::string expected = std::string(name) + ".dtype == ";
  for (const ffi::DataType& dtype : dtypes) {
    expected.append(&dtype == dtypes.begin() ? "" : " or ") += FormatDType(dtype);
  }
  ThrowMismatch(expected, FormatDType(buffer.element_type()));
}

void RequireShape(const char* name, const Buffer& buffer, Shape expected) {
  if (std::ranges::equal(GetShape(buffer), expected)) return;
  ThrowMismatch(name + (".shape == " + FormatShape(expected)), FormatShape(GetShape(buffer)));
}

void RequireBatchShape(const char* name, const Buffer& buffer, size_t core_rank, Shape expected) {
  const Shape actual = GetBatchShape(name, buffer, core_rank);
  if (std::ranges::equal(actual, expected)) return;
  ThrowMismatch(name + (".shape[:-" + std::to_string(core_rank) + "] == " + FormatShape(expected)),
                FormatShape(actual));
}

void RequireNoOverlap(const Buffer& out, const char* name, const Buffer& operand) {
  const auto begin = [](const Buffer& x) { return reinterpret_cast<uintptr_t>(x.untyped_data()); };
  const auto end = [&](const Buffer& x) { return begin(x) + x.size_bytes(); };
  if (std::max(begin(out), begin(operand)) >= std::min(end(out), end(operand))) return;
  throw std::invalid_argument("out shares memory with an operand: expected no overlap with " +
                              std::string(name));
}

Batch Decoder::MakeBatch() const {
  Batch batch;
  for (auto size = batch_shape_.rbegin(); size != batch_shape_.rend(); ++size) {
    if (*size == 1) continue;
    if (batch.rank == Batch::kMaxRank) {
      ThrowMismatch("at most " + std::to_string(Batch::kMaxRank) + " batch dimensions other than 1",
                    FormatShape(batch_shape_));
    }
    batch.size *= batch.dims[batch.rank++] = *size;
  }
  return batch;
}

BatchedBuffer Decoder::MakeBuffer(const char* name, const Buffer& buffer, ffi::DataType dtype,
                                  std::initializer_list<int64_t> core_shape) const {
  const Shape batch_shape = GetBatchShape(name, buffer, core_shape.size());
  const Shape actual_core_shape = GetShape(buffer).last(core_shape.size());
  RequireDType(name, buffer, {dtype});
  if (!std::ranges::equal(actual_core_shape, core_shape)) {
    ThrowMismatch(name + (".shape[-" + std::to_string(core_shape.size()) +
                          ":] == " + FormatShape(core_shape)),
                  FormatShape(actual_core_shape));
  }

  BatchedBuffer batched{static_cast<std::byte*>(buffer.untyped_data()),
                        int64_t(ffi::ByteWidth(dtype)), 0};
  for (const int64_t size : core_shape) batched.array_bytes *= size;
  uint32_t bit = 1;
  auto result_size = batch_shape_.rbegin();
  for (auto size = batch_shape.rbegin(); size != batch_shape.rend(); ++size, ++result_size) {
    if (result_size == batch_shape_.rend() || (*size != *result_size && *size != 1)) {
      ThrowMismatch("the batch shape of " + std::string(name) + " to broadcast to " +
                        FormatShape(batch_shape_),
                    FormatShape(batch_shape));
    }
    if (*size != 1) batched.batched_dims_mask |= bit;
    if (*result_size != 1) bit <<= 1;
  }
  return batched;
}

Call Decoder::MakeCall(int64_t row_count, int64_t column_count, int64_t capacity, const char* name,
                       const Buffer& indices) const {
  RequireDType(name, indices, {ffi::S32, ffi::S64});
  if (std::min(row_count, column_count) < 0 || std::max(row_count, column_count) > kMaxDimension) {
    ThrowMismatch("both matrix dimensions in [0, 2**31)", FormatShape({{row_count, column_count}}));
  }
  if (capacity > kMaxDimension && indices.element_type() != ffi::S64) {
    ThrowMismatch(name + (".dtype == int64 for a capacity of " + std::to_string(capacity)),
                  "int32");
  }
  return {MakeBatch(), row_count, column_count, capacity, GetDType(indices)};
}

BatchedIndex Decoder::MakeIndex(const IndexOperands& index, const Call& call,
                                int64_t group_count) const {
  const ffi::DataType dtype = call.index_dtype == DType::kS32 ? ffi::S32 : ffi::S64;
  const bool has_value_indices = index.value_indices && index.value_indices->element_count() > 0;
  return {MakeBuffer("indptr", index.indptr, dtype, {group_count + 1}),
          MakeBuffer("indices", index.indices, dtype, {call.capacity}),
          has_value_indices
              ? MakeBuffer("value_indices", *index.value_indices, dtype, {call.capacity})
              : BatchedBuffer()};
}

BatchedIndex Decoder::MakeResultIndex(const IndexOperands& index, const Call& call,
                                      int64_t group_count) const {
  RequireBatchShape("out.indices", index.indices, 1, batch_shape_);
  RequireShape("out.value_indices", index.value_indices.value(), GetShape(index.indices));
  return MakeIndex(index, call, group_count);
}

IndexedCall Decoder::MakeIndexedCall(const IndexOperands& index, int64_t column_count) const {
  const Call call = MakeCall(GetDimension("indptr", index.indptr, -1) - 1, column_count,
                             GetDimension("indices", index.indices, -1), "indices", index.indices);
  return {call, MakeIndex(index, call, call.row_count)};
}

ProductCall Decoder::MakeProductCall(const IndexOperands& index, const char* dense_name,
                                     const Buffer& dense, const Buffer& out) const {
  const DType dtype = GetDType(dense, dense_name);
  if (GetAccumulationDType(dtype) == dtype) {
    RequireDType("out", out, {dense.element_type()});
  } else {
    RequireDType("out", out, {dense.element_type(), ffi::F32});
  }
  return {MakeIndexedCall(index, GetDimension(dense_name, dense, -2)),
          GetDimension(dense_name, dense, -1),
          dtype,
          GetDType(out),
          {}};
}

}  // namespace jaxops
