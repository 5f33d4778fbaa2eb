#include "xla_ffi/common/decode_messages.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "xla_ffi/common/binding.h"

namespace jaxops {
namespace {

namespace ffi = xla::ffi;

constexpr int kCoreRank = 1 + kFeatureRank;

using FeatureShape = std::array<int64_t, kFeatureRank>;

struct Operand {
  const char* name;
  Buffer buffer;
  Domain domain;

  bool IsPresent() const { return domain != Domain::kAbsent && buffer.element_type() != ffi::PRED; }

  FeatureShape GetFeatureShape() const {
    FeatureShape shape;
    for (int axis = 0; axis < kFeatureRank; ++axis) {
      shape[axis] = GetDimension(name, buffer, axis - kFeatureRank);
    }
    return shape;
  }
};

FeatureShape BroadcastFeatureShapes(std::initializer_list<Operand> operands) {
  FeatureShape sizes = {1, 1, 1};
  for (const Operand& operand : operands) {
    if (!operand.IsPresent()) continue;
    const FeatureShape shape = operand.GetFeatureShape();
    for (int axis = 0; axis < kFeatureRank; ++axis) {
      if (shape[axis] == 1 || shape[axis] == sizes[axis]) continue;
      if (sizes[axis] != 1) {
        ThrowMismatch(std::string("the feature shape of ") + operand.name + " to broadcast with " +
                          FormatShape(sizes),
                      FormatShape(shape));
      }
      sizes[axis] = shape[axis];
    }
  }
  return sizes;
}

class MessageDecoder {
 public:
  MessageDecoder(const IndexOperands& index, int64_t column_count, const Buffer& out)
      : decoder_("out", out, kCoreRank), call_(decoder_.MakeIndexedCall(index, column_count)) {}

  const IndexedCall& call() const { return call_; }

  MessageProduct MakeProduct(Operand left, Operand right, const Operand& selection,
                             const Operand& out) const {
    if (!left.IsPresent()) std::swap(left, right);
    RequireDType(left.name, left.buffer, {ffi::F16, ffi::BF16, ffi::F32, ffi::F64});
    const ffi::DataType dtype = left.buffer.element_type();
    RequireDType(out.name, out.buffer, {dtype, dtype == ffi::F64 ? ffi::F64 : ffi::F32});

    const FeatureShape sizes = BroadcastFeatureShapes({left, right, selection, out});
    MessageProduct product{{1, 1, 1},
                           MakeArray(left, dtype, sizes),
                           MakeArray(right, dtype, sizes),
                           MakeArray(selection, ffi::S32, sizes),
                           MakeArray(out, out.buffer.element_type(), sizes),
                           GetDType(left.buffer),
                           GetDType(out.buffer)};
    std::copy_if(sizes.rbegin(), sizes.rend(), std::rbegin(product.sizes),
                 [](int64_t size) { return size != 1; });
    return product;
  }

  FeatureArray MakeArray(const Operand& operand, ffi::DataType dtype,
                         const FeatureShape& sizes) const {
    if (!operand.IsPresent()) return {};
    const int64_t length = operand.domain == Domain::kRow      ? call_.row_count
                           : operand.domain == Domain::kColumn ? call_.column_count
                                                               : call_.capacity;
    const FeatureShape shape = operand.GetFeatureShape();
    FeatureArray array{decoder_.MakeBuffer(operand.name, operand.buffer, dtype,
                                           {length, shape[0], shape[1], shape[2]}),
                       operand.domain, 1};
    for (int axis = kInnerAxis, target_axis = kInnerAxis; axis >= 0; --axis) {
      if (sizes[axis] != 1) array.strides[target_axis--] = shape[axis] == 1 ? 0 : array.width;
      array.width *= shape[axis];
    }
    return array;
  }

 private:
  const Decoder decoder_;
  const IndexedCall call_;
};

template <class T>
T GetAttribute(const ffi::Dictionary& attributes, const char* name) {
  return GetValueOrThrow(attributes.get<T>(name));
}

Operand MakeSelection(Buffer selection, const ffi::Dictionary& attributes) {
  const bool selects_by_column = GetAttribute<bool>(attributes, "selects_by_column");
  return {"selection", selection, selects_by_column ? Domain::kColumn : Domain::kRow};
}

}  // namespace

MessageCall DecodeGspmm(const IndexOperands& index, Buffer x, Buffer edge, Buffer selection,
                        const ffi::Dictionary& attributes, Buffer out) {
  const MessageDecoder decoder(index, GetAttribute<int64_t>(attributes, "column_count"), out);
  return {decoder.call(),
          {.by_row = decoder.MakeProduct({"x", x, Domain::kColumn}, {"edge", edge, Domain::kSlot},
                                         MakeSelection(selection, attributes),
                                         {"out", out, Domain::kRow})}};
}

MessageCall DecodeGspmmMinMax(const IndexOperands& index, Buffer x, Buffer edge,
                              const ffi::Dictionary& attributes, Buffer out, Buffer arg_indices) {
  const MessageDecoder decoder(index, GetAttribute<int64_t>(attributes, "column_count"), out);
  const Operand left{"x", x, Domain::kColumn}, right{"edge", edge, Domain::kSlot},
      result{"out", out, Domain::kRow};
  const FeatureShape sizes = BroadcastFeatureShapes({left, right, result});
  if (sizes != result.GetFeatureShape()) {
    ThrowMismatch("out.shape[-3:] == " + FormatShape(sizes), FormatShape(result.GetFeatureShape()));
  }
  if (decoder.call().capacity > kMaxDimension) {
    ThrowMismatch("capacity < 2**31", std::to_string(decoder.call().capacity));
  }
  RequireShape("arg_indices", arg_indices, GetShape(out));
  RequireDType("arg_indices", arg_indices, {ffi::S32});

  MessageProduct product = decoder.MakeProduct(left, right, {"", x, Domain::kAbsent}, result);
  product.is_add = GetAttribute<bool>(attributes, "is_add");
  product.reduction = GetAttribute<bool>(attributes, "is_max") ? Reduction::kMax : Reduction::kMin;
  product.arg_indices =
      decoder.MakeArray({"arg_indices", arg_indices, Domain::kRow}, ffi::S32, sizes).buffer;
  return {decoder.call(), {.by_row = product}};
}

MessageCall DecodeGspmmPullback(const IndexOperands& index, Buffer cotangent, Buffer x, Buffer edge,
                                Buffer x_cotangent, Buffer edge_cotangent) {
  const MessageDecoder decoder(index, GetDimension("cotangent", cotangent, -kCoreRank),
                               x_cotangent);
  RequireBatchShape("edge_cotangent", edge_cotangent, kCoreRank,
                    GetBatchShape("x_cotangent", x_cotangent, kCoreRank));
  RequireDType("cotangent", cotangent, {ffi::F16, ffi::BF16, ffi::F32, ffi::F64});
  const Operand left{"cotangent", cotangent, Domain::kColumn}, selection{"", x, Domain::kAbsent};
  return {decoder.call(),
          {decoder.MakeProduct(left, {"edge", edge, Domain::kSlot}, selection,
                               {"x_cotangent", x_cotangent, Domain::kRow}),
           decoder.MakeProduct(left, {"x", x, Domain::kRow}, selection,
                               {"edge_cotangent", edge_cotangent, Domain::kSlot})}};
}

MessageCall DecodeGsddmm(const IndexOperands& index, Buffer u, Buffer v, Buffer selection,
                         const ffi::Dictionary& attributes, Buffer out) {
  const MessageDecoder decoder(index, GetAttribute<int64_t>(attributes, "column_count"), out);
  MessageProduct product =
      decoder.MakeProduct({"u", u, Domain::kRow}, {"v", v, Domain::kColumn},
                          MakeSelection(selection, attributes), {"out", out, Domain::kSlot});
  product.is_add = GetAttribute<bool>(attributes, "is_add");
  return {decoder.call(), {.by_slot = product}};
}

MessageCall DecodeEdgeSoftmax(const IndexOperands& index, Buffer scores, int64_t column_count,
                              Buffer out) {
  RequireDType("scores", scores, {ffi::F32, ffi::F64});
  const Decoder decoder("out", out, 2);
  const IndexedCall call = decoder.MakeIndexedCall(index, column_count);
  const int64_t width = GetDimension("scores", scores, -1);
  const auto make_array = [&](const char* name, const Buffer& buffer) {
    return FeatureArray{
        decoder.MakeBuffer(name, buffer, scores.element_type(), {call.capacity, width}),
        Domain::kSlot,
        width,
        {0, 0, 1}};
  };
  MessageProduct product{
      {1, 1, width}, make_array("scores", scores), {}, {}, make_array("out", out), GetDType(scores),
      GetDType(out)};
  product.is_softmax = true;
  return {call, {.by_slot = product}};
}

}  // namespace jaxops
