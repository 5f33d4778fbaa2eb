#include "xla_ffi/common/decode.h"

#include <algorithm>
#include <bit>
#include <string>
#include <vector>

namespace jaxops {
namespace {

namespace ffi = xla::ffi;

// The result for a single column may be a vector.
bool IsVector(const Buffer& out) { return GetShape(out).size() == 1; }

Decoder MakeSpmmDecoder(const Buffer& out) { return {"out", out, IsVector(out) ? 1u : 2u}; }

// Omits the dimensions of size 1.
std::string FormatBatch(const Batch& batch) {
  std::vector<int64_t> shape(batch.dims, batch.dims + batch.rank);
  std::ranges::reverse(shape);
  return FormatShape(shape);
}

}  // namespace

Guards DecodeGuards(Buffer guard) {
  if (guard.element_count() == 0) return {};
  RequireDType("guard", guard, {ffi::S32, ffi::S64});
  RequireCount("words in guard", GetDimension("guard", guard, -1), kGuardLength);
  return {static_cast<const int32_t*>(guard.untyped_data()),
          int64_t(guard.element_count() / kGuardLength), guard.element_type() == ffi::S64 ? 2 : 1};
}

SpmmCall DecodeSpmm(const IndexOperands& index, Buffer values, Buffer b, Buffer out) {
  const Decoder decoder = MakeSpmmDecoder(out);
  ProductCall call = decoder.MakeProductCall(index, "b", b, out);
  RequireNoOverlap(out, "values", values);
  RequireNoOverlap(out, "b", b);
  call.out = IsVector(out) && call.width == 1
                 ? decoder.MakeBuffer("out", out, out.element_type(), {call.row_count})
                 : decoder.MakeBuffer("out", out, out.element_type(), {call.row_count, call.width});
  return {call, decoder.MakeBuffer("values", values, b.element_type(), {call.capacity}),
          decoder.MakeBuffer("b", b, b.element_type(), {call.column_count, call.width})};
}

SpmmCall DecodeSpmm(const IndexOperands& index, const IndexOperands& csc_index, Buffer values,
                    Buffer b, Buffer out) {
  SpmmCall call = DecodeSpmm(index, values, b, out);
  if (csc_index.indptr.element_count() > 0) {
    call.csc_index = MakeSpmmDecoder(out).MakeIndex(csc_index, call, call.column_count);
  }
  return call;
}

SpmmCall DecodeAddmm(const IndexOperands& index, Buffer values, Buffer b, Buffer c, Buffer alpha,
                     Buffer beta, Buffer out) {
  SpmmCall call = DecodeSpmm(index, values, b, out);
  if (c.element_count() > 0 && c.untyped_data() != out.untyped_data()) {
    ThrowMismatch("c to alias out", "a separate buffer");
  }
  const ffi::DataType scalar_dtype =
      GetAccumulationDType(call.dtype) == call.dtype ? b.element_type() : ffi::F32;
  call.alpha = MakeSpmmDecoder(out).MakeBuffer("alpha", alpha, scalar_dtype, {});
  call.beta = MakeSpmmDecoder(out).MakeBuffer("beta", beta, scalar_dtype, {});
  return call;
}

SpmmCall DecodeSpmmMinMax(const IndexOperands& index, Buffer values, Buffer b, bool is_max,
                          Buffer out, Buffer arg_indices) {
  SpmmCall call = DecodeSpmm(index, values, b, out);
  RequireDType("values", values, {ffi::F16, ffi::BF16, ffi::F32, ffi::F64, ffi::S32, ffi::S64});
  if (call.capacity > kMaxDimension) {
    ThrowMismatch("capacity < 2**31", std::to_string(call.capacity));
  }
  call.reduction = is_max ? Reduction::kMax : Reduction::kMin;
  if (arg_indices.element_count() > 0) {
    RequireShape("arg_indices", arg_indices, GetShape(out));
    call.arg_indices = MakeSpmmDecoder(out).MakeBuffer("arg_indices", arg_indices, ffi::S32,
                                                       {call.row_count, call.width});
  }
  return call;
}

SddmmCall DecodeSddmm(const IndexOperands& index, Buffer u, Buffer v, Buffer out) {
  const Decoder decoder("out", out, 1);
  ProductCall call = decoder.MakeProductCall(index, "v", v, out);
  RequireNoOverlap(out, "u", u);
  RequireNoOverlap(out, "v", v);
  call.out = decoder.MakeBuffer("out", out, out.element_type(), {call.capacity});
  return {call, decoder.MakeBuffer("u", u, v.element_type(), {call.row_count, call.width}),
          decoder.MakeBuffer("v", v, v.element_type(), {call.column_count, call.width})};
}

SoftmaxCall DecodeSoftmax(const IndexOperands& index, Buffer values, std::optional<Buffer> tangents,
                          int64_t column_count, Buffer out) {
  const Decoder decoder("out", out, 1);
  const IndexedCall call = decoder.MakeIndexedCall(index, column_count);
  RequireDType("out", out, {ffi::F32, ffi::F64});
  const auto make_buffer = [&](const char* name, const Buffer& buffer) {
    return decoder.MakeBuffer(name, buffer, out.element_type(), {call.capacity});
  };
  return {call, GetDType(out), make_buffer("values", values),
          tangents ? make_buffer("tangents", *tangents) : BatchedBuffer(), make_buffer("out", out)};
}

ArgCotangentCall DecodeArgCotangent(const IndexOperands& index, Buffer arg_indices,
                                    Buffer cotangent, Buffer other, bool of_values, Buffer out) {
  const Decoder decoder("out", out, of_values ? 1 : 2);
  RequireDType("out", out, {ffi::F32, ffi::F64});
  const ffi::DataType dtype = out.element_type();
  const Buffer& b = of_values ? other : out;
  ProductCall call = decoder.MakeProductCall(index, "b", b, out);
  const BatchedBuffer values =
      decoder.MakeBuffer("values", of_values ? out : other, dtype, {call.capacity});
  const BatchedBuffer dense = decoder.MakeBuffer("b", b, dtype, {call.column_count, call.width});
  call.out = of_values ? values : dense;
  return {call, of_values,
          decoder.MakeBuffer("arg_indices", arg_indices, ffi::S32, {call.row_count, call.width}),
          decoder.MakeBuffer("cotangent", cotangent, dtype, {call.row_count, call.width}),
          of_values ? dense : values};
}

CompressCall DecodeCompress(Buffer row, Buffer col, Buffer mask, Dims shape, bool by_column,
                            const IndexOperands& out) {
  RequireCount("dimensions in shape", shape.size(), 2);
  const Decoder decoder("out.indptr", out.indptr, 1);
  const Call call = decoder.MakeCall(shape[0], shape[1], GetDimension("row", row, -1), "row", row);
  return {call,
          decoder.MakeBuffer("row", row, row.element_type(), {call.capacity}),
          decoder.MakeBuffer("col", col, row.element_type(), {call.capacity}),
          decoder.MakeBuffer("mask", mask, ffi::PRED, {call.capacity}),
          by_column,
          decoder.MakeResultIndex(out, call, shape[by_column])};
}

TransposeCall DecodeTranspose(Buffer indptr, Buffer indices, int64_t column_count,
                              const IndexOperands& out) {
  const Decoder decoder("out.indptr", out.indptr, 1);
  const IndexedCall call = decoder.MakeIndexedCall({indptr, indices, std::nullopt}, column_count);
  return {call, decoder.MakeResultIndex(out, call, column_count)};
}

void RequireSameBatch(const Call& first, const Call& second) {
  if (std::ranges::equal(first.batch.dims, second.batch.dims)) return;
  ThrowMismatch("both results to have the batch shape " + FormatBatch(first.batch),
                FormatBatch(second.batch));
}

BatchedBuffer DecodeArgIndices(Buffer arg_indices, Buffer cotangent, Buffer out,
                               size_t out_core_rank) {
  return Decoder("out", out, out_core_rank)
      .MakeBuffer(
          "arg_indices", arg_indices, ffi::S32,
          {GetDimension("cotangent", cotangent, -2), GetDimension("cotangent", cotangent, -1)});
}

ScheduleCall DecodeSchedule(Buffer indptr, Buffer guard, int64_t capacity, int64_t segment_length) {
  const Decoder decoder("indptr", indptr, 1);
  const Call call =
      decoder.MakeCall(GetDimension("indptr", indptr, -1) - 1, 0, capacity, "indptr", indptr);
  if (!std::has_single_bit<uint64_t>(segment_length) || segment_length > kMaxSegmentLength) {
    ThrowMismatch("segment_length to be a power of two up to " + std::to_string(kMaxSegmentLength),
                  std::to_string(segment_length));
  }
  const Guards guards = DecodeGuards(guard);
  if (guards.count > 0) RequireCount("guards, one for each indptr", guards.count, call.batch.size);
  return {call,
          decoder.MakeBuffer("indptr", indptr, indptr.element_type(), {call.row_count + 1}),
          {},
          int(segment_length),
          guards};
}

BatchedBuffer DecodeScheduleBuffer(Buffer schedule, int64_t word_count, Buffer indptr,
                                   const BatchedBuffer& decoded_indptr) {
  RequireBatchShape("schedule", schedule, 1, GetBatchShape("indptr", indptr, 1));
  BatchedBuffer batched =
      Decoder("indptr", indptr, 1).MakeBuffer("schedule", schedule, ffi::S32, {word_count});
  batched.batched_dims_mask = decoded_indptr.batched_dims_mask;
  return batched;
}

SwapAxesCall DecodeSwapAxes(Buffer x, Buffer out) {
  const Decoder decoder("out", out, 2);
  const int64_t row_count = GetDimension("x", x, -2);
  const int64_t column_count = GetDimension("x", x, -1);
  return {decoder.MakeBatch(),
          row_count,
          column_count,
          GetDType(x, "x"),
          decoder.MakeBuffer("x", x, x.element_type(), {row_count, column_count}),
          decoder.MakeBuffer("out", out, x.element_type(), {column_count, row_count})};
}

}  // namespace jaxops
