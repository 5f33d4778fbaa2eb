// Binds the CUDA operations to XLA. After the buffers that its function here names, a handler takes
// a schedule if it traverses a compressed index, and always one more result for scratch.
#include "xla_ffi/cuda/handlers.h"

#include <algorithm>
#include <optional>
#include <span>

#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "xla_ffi/common/decode_attention.h"
#include "xla_ffi/common/decode_messages.h"
#include "xla_ffi/cuda/attention.h"
#include "xla_ffi/cuda/operations.h"
#include "xla_ffi/cuda/stages.h"

namespace jaxops::cuda {
namespace {

namespace ffi = xla::ffi;

struct Context {
  cudaStream_t stream;
  Recorder recorder;
  std::span<const Buffer> operands, results;
  const ffi::Dictionary& attributes;

  template <class T>
  T GetAttribute(const char* name) const {
    return GetValueOrThrow(attributes.get<T>(name));
  }

  LaunchContext MakeLaunchContext() const {
    const Buffer& scratch = results.back();
    return {stream, recorder, static_cast<std::byte*>(scratch.untyped_data()),
            static_cast<int64_t>(scratch.size_bytes())};
  }

  ScheduledContext MakeScheduledContext(const IndexedCall& call, const Plan& plan) const {
    const int64_t word_count =
        GetScheduleWordCount(call.row_count, call.capacity, plan.segment_length);
    return {
        MakeLaunchContext(), plan,
        DecodeScheduleBuffer(operands.back(), word_count, operands.front(), call.csr_index.indptr)};
  }

  // `gathered` is the dense operand whose rows the indices select.
  ScheduledContext PlanProduct(Operation operation, const ProductCall& call,
                               const Buffer& gathered) const {
    const int64_t row_count = gathered.element_count() / std::max<int64_t>(call.width, 1);
    return MakeScheduledContext(
        call, MakePlan(operation, {call.batch.size, call.row_count, call.capacity, call.width,
                                   row_count, call.dtype}));
  }
};

void RunSchedule(const Context& context, Buffer indptr, Buffer guard, Buffer out) {
  const auto capacity = context.GetAttribute<int64_t>("capacity");
  const auto segment_length = context.GetAttribute<int64_t>("segment_length");
  ScheduleCall call = DecodeSchedule(indptr, guard, capacity, segment_length);
  const int64_t word_count = GetScheduleWordCount(call.row_count, capacity, call.segment_length);
  call.out = DecodeScheduleBuffer(out, word_count, indptr, call.indptr);
  BuildSchedule(call, context.MakeLaunchContext());
}

void RunProduct(const Context& context, const SpmmCall& call, Buffer b) {
  const ScheduledContext scheduled = context.PlanProduct(Operation::kSpmm, call, b);
  (scheduled.plan.is_narrow ? Spmv : Spmm)(call, scheduled);
}

void RunSpmm(const Context& context, Buffer indptr, Buffer indices, Buffer value_indices,
             Buffer values, Buffer b, Buffer out) {
  RunProduct(context, DecodeSpmm({indptr, indices, value_indices}, values, b, out), b);
}

void RunAddmm(const Context& context, Buffer indptr, Buffer indices, Buffer value_indices,
              Buffer values, Buffer b, Buffer c, Buffer alpha, Buffer beta, Buffer out) {
  RunProduct(context, DecodeAddmm({indptr, indices, value_indices}, values, b, c, alpha, beta, out),
             b);
}

void RunMinMax(const Context& context, Buffer indptr, Buffer indices, Buffer value_indices,
               Buffer values, Buffer b, Buffer out, Buffer arg_indices) {
  const bool is_max = context.GetAttribute<bool>("is_max");
  const SpmmCall call =
      DecodeSpmmMinMax({indptr, indices, value_indices}, values, b, is_max, out, arg_indices);
  SpmmMinMax(call, context.PlanProduct(Operation::kMinMax, call, b));
}

void RunSddmm(const Context& context, Buffer indptr, Buffer indices, Buffer value_indices, Buffer u,
              Buffer v, Buffer out) {
  const SddmmCall call = DecodeSddmm({indptr, indices, value_indices}, u, v, out);
  Sddmm(call, context.PlanProduct(Operation::kSddmm, call, v));
}

// The compressed index is that of the transpose.
void RunPullback(const Context& context, Buffer indptr, Buffer indices, Buffer value_indices,
                 Buffer values, Buffer cotangent, Buffer b, Buffer values_gradient,
                 Buffer b_gradient) {
  const IndexOperands index{indptr, indices, value_indices};
  const SpmmCall spmm = DecodeSpmm(index, values, cotangent, b_gradient);
  const SddmmCall sddmm = DecodeSddmm(index, b, cotangent, values_gradient);
  RequireSameBatch(spmm, sddmm);
  RequireDType("values", values, {ffi::F16, ffi::BF16, ffi::F32, ffi::F64});
  SpmmBackward(spmm, sddmm, context.PlanProduct(Operation::kSpmmBackward, spmm, cotangent));
}

// The gradient of the values, by row, or that of b, by column. The operand that is differentiated
// is passed as an empty buffer.
void RunMinMaxGradient(const Context& context, Buffer indptr, Buffer indices, Buffer value_indices,
                       Buffer values, Buffer b, Buffer cotangent, Buffer arg_indices, Buffer out) {
  RequireDType("cotangent", cotangent, {ffi::F32, ffi::F64});
  const IndexOperands index{indptr, indices, value_indices};
  const bool of_values = context.GetAttribute<bool>("of_values");
  const BatchedBuffer selection = DecodeArgIndices(arg_indices, cotangent, out, of_values ? 1 : 2);
  if (of_values) {
    const SddmmCall call = DecodeSddmm(index, cotangent, b, out);
    return MinMaxValuesGradient(call, selection,
                                context.PlanProduct(Operation::kMinMaxValuesGradient, call, b));
  }
  const SpmmCall call = DecodeSpmm(index, values, cotangent, out);
  MinMaxDenseGradient(call, selection,
                      context.PlanProduct(Operation::kMinMaxDenseGradient, call, cotangent));
}

ScheduledContext PlanMessages(const Context& context, Operation operation,
                              const MessageCall& call) {
  const MessageProduct& product = call.products.GetFirst();
  const ProblemSize size{call.batch.size, call.row_count, call.capacity, product.out.width, 0,
                         product.dtype};
  return context.MakeScheduledContext(call, MakePlan(operation, size));
}

void RunMessageCall(const Context& context, const MessageCall& call) {
  const bool is_sum = call.products.by_row.reduction == Reduction::kSum;
  PassMessages(call, PlanMessages(context, is_sum ? Operation::kSpmm : Operation::kMinMax, call));
}

void RunGspmm(const Context& context, Buffer indptr, Buffer indices, Buffer value_indices, Buffer x,
              Buffer edge, Buffer selection, Buffer out) {
  RunMessageCall(context, DecodeGspmm({indptr, indices, value_indices}, x, edge, selection,
                                      context.attributes, out));
}

void RunGspmmMinMax(const Context& context, Buffer indptr, Buffer indices, Buffer value_indices,
                    Buffer x, Buffer edge, Buffer out, Buffer arg_indices) {
  RunMessageCall(context, DecodeGspmmMinMax({indptr, indices, value_indices}, x, edge,
                                            context.attributes, out, arg_indices));
}

void RunGspmmPullback(const Context& context, Buffer indptr, Buffer indices, Buffer value_indices,
                      Buffer cotangent, Buffer x, Buffer edge, Buffer x_cotangent,
                      Buffer edge_cotangent) {
  RunMessageCall(context, DecodeGspmmPullback({indptr, indices, value_indices}, cotangent, x, edge,
                                              x_cotangent, edge_cotangent));
}

void RunGsddmm(const Context& context, Buffer indptr, Buffer indices, Buffer value_indices,
               Buffer u, Buffer v, Buffer selection, Buffer out) {
  RunMessageCall(context, DecodeGsddmm({indptr, indices, value_indices}, u, v, selection,
                                       context.attributes, out));
}

void RunEdgeSoftmax(const Context& context, Buffer indptr, Buffer indices, Buffer value_indices,
                    Buffer scores, Buffer out) {
  const MessageCall call = DecodeEdgeSoftmax({indptr, indices, value_indices}, scores,
                                             context.GetAttribute<int64_t>("column_count"), out);
  EdgeSoftmax(call, PlanMessages(context, Operation::kSoftmax, call));
}

void RunSoftmaxCall(const Context& context, const IndexOperands& index, Buffer values,
                    std::optional<Buffer> tangents, Buffer out) {
  const SoftmaxCall call =
      DecodeSoftmax(index, values, tangents, context.GetAttribute<int64_t>("column_count"), out);
  const ProblemSize size{call.batch.size, call.row_count, call.capacity, 1, 0, call.dtype};
  Softmax(call, context.MakeScheduledContext(call, MakePlan(Operation::kSoftmax, size)));
}

void RunSoftmax(const Context& context, Buffer indptr, Buffer indices, Buffer value_indices,
                Buffer values, Buffer out) {
  RunSoftmaxCall(context, {indptr, indices, value_indices}, values, std::nullopt, out);
}

void RunSoftmaxTangent(const Context& context, Buffer indptr, Buffer indices, Buffer value_indices,
                       Buffer weights, Buffer tangents, Buffer out) {
  RunSoftmaxCall(context, {indptr, indices, value_indices}, weights, tangents, out);
}

// decode_attention.h lists the buffers.
template <AttentionPass kPass>
void RunAttention(const Context& context) {
  const auto drop_last = [](std::span<const Buffer> buffers) {
    return buffers.first(buffers.size() - !buffers.empty());
  };
  const AttentionCall call =
      DecodeAttention(kPass, context.GetAttribute<bool>("is_additive"), drop_last(context.operands),
                      drop_last(context.results));
  const AttentionConfig& config = call.config;
  const Plan plan =
      MakeAttentionPlan(call.batch.size, call.row_count, call.capacity, config.head_count,
                        std::max(config.width, config.value_width), config.dtype);
  Attend(call, context.MakeScheduledContext(call, plan));
}

void RunCompress(const Context& context, Buffer row, Buffer col, Buffer mask, Buffer indptr,
                 Buffer indices, Buffer value_indices) {
  Compress(
      DecodeCompress(row, col, mask, context.GetAttribute<Dims>("shape"),
                     context.GetAttribute<bool>("by_column"), {indptr, indices, value_indices}),
      context.MakeLaunchContext());
}

void RunTranspose(const Context& context, Buffer indptr, Buffer indices, Buffer out_indptr,
                  Buffer out_indices, Buffer out_value_indices) {
  Transpose(DecodeTranspose(indptr, indices, context.GetAttribute<int64_t>("column_count"),
                            {out_indptr, out_indices, out_value_indices}),
            context.MakeLaunchContext());
}

// Calls kRun with the first operands and all results but the scratch buffer.
template <auto kRun>
void CallWithBuffers(const Context& context) {
  [&]<class... Buffers>(void (*run)(const Context&, Buffers...)) {
    const size_t operand_count = sizeof...(Buffers) - (context.results.size() - 1);
    if (context.results.empty() || operand_count > context.operands.size()) {
      ThrowMismatch(
          "at least " + std::to_string(sizeof...(Buffers) + 1) + " buffers, the last for scratch",
          std::to_string(context.operands.size()) + " operands and " +
              std::to_string(context.results.size()) + " results");
    }
    [&]<size_t... I>(std::index_sequence<I...>) {
      run(context, I < operand_count ? context.operands[I] : context.results[I - operand_count]...);
    }(std::index_sequence_for<Buffers...>());
  }(kRun);
}

struct Target {
  const char* name;
  void (*run)(const Context&);
};

constexpr Target kTargets[] = {
    {"schedule", CallWithBuffers<RunSchedule>},
    {"spmm", CallWithBuffers<RunSpmm>},
    {"addmm", CallWithBuffers<RunAddmm>},
    {"spmm_minmax", CallWithBuffers<RunMinMax>},
    {"sddmm", CallWithBuffers<RunSddmm>},
    {"pullback", CallWithBuffers<RunPullback>},
    {"scatter_arg_cotangent", CallWithBuffers<RunMinMaxGradient>},
    {"gspmm", CallWithBuffers<RunGspmm>},
    {"gspmm_minmax", CallWithBuffers<RunGspmmMinMax>},
    {"gspmm_pullback", CallWithBuffers<RunGspmmPullback>},
    {"gsddmm", CallWithBuffers<RunGsddmm>},
    {"edge_softmax", CallWithBuffers<RunEdgeSoftmax>},
    {"softmax", CallWithBuffers<RunSoftmax>},
    {"softmax_tangent", CallWithBuffers<RunSoftmaxTangent>},
    {"attention", RunAttention<AttentionPass::kForward>},
    {"attention_row_gradients", RunAttention<AttentionPass::kRowGradients>},
    {"attention_column_gradients", RunAttention<AttentionPass::kColumnGradients>},
    {"compress", CallWithBuffers<RunCompress>},
    {"transpose", CallWithBuffers<RunTranspose>},
};

// Kernels load and store whole vectors. XLA aligns every buffer at least that far.
Buffer RequireAligned(const Buffer& buffer) {
  const auto offset = reinterpret_cast<uintptr_t>(buffer.untyped_data()) % kVectorBytes;
  if (offset != 0 && buffer.element_count() > 0) {
    throw std::invalid_argument("expected buffers at multiples of " + std::to_string(kVectorBytes) +
                                " bytes, got one at the offset " + std::to_string(offset));
  }
  return buffer;
}

template <ffi::ExecutionStage kStage>
struct StageFunction {
  const Target& target;

  ffi::Error operator()(cudaStream_t stream, int32_t device, ffi::RemainingArgs arguments,
                        ffi::RemainingRets returns, ffi::Dictionary attributes) const {
    return CatchExceptions(target.name, [&] {
      const Launch launch{target.name, device, reinterpret_cast<uintptr_t>(stream),
                          GetValueOrThrow(attributes.get<int64_t>("site"))};
      const auto run_stage = kStage == ffi::ExecutionStage::kInitialize ? Initialize : Execute;
      run_stage(launch, [&](cudaStream_t launch_stream, const Recorder& recorder) {
        std::vector<Buffer> operands, results;
        for (size_t i = 0; i < arguments.size(); ++i) {
          operands.push_back(RequireAligned(GetValueOrThrow(arguments.get<Buffer>(i))));
        }
        for (size_t i = 0; i < returns.size(); ++i) {
          results.push_back(RequireAligned(*GetValueOrThrow(returns.get<Buffer>(i))));
        }
        target.run({launch_stream, recorder, operands, results, attributes});
      });
    });
  }
};

template <ffi::ExecutionStage kStage, size_t kTargetIndex>
XLA_FFI_Error* HandleCall(XLA_FFI_CallFrame* frame) {
  static const auto* const handler =
      ffi::Ffi::Bind<kStage>()
          .template Ctx<ffi::PlatformStream<cudaStream_t>>()
          .template Ctx<ffi::DeviceOrdinal>()
          .RemainingArgs()
          .RemainingRets()
          .Attrs()
          .To(StageFunction<kStage>{kTargets[kTargetIndex]}, {ffi::Traits::kCmdBufferCompatible})
          .release();
  return handler->Call(frame);
}

template <ffi::ExecutionStage kStage>
HandlerTable GetHandlers() {
  return []<size_t... I>(std::index_sequence<I...>) {
    return HandlerTable{{kTargets[I].name, HandleCall<kStage, I>}...};
  }(std::make_index_sequence<std::size(kTargets)>());
}

}  // namespace

HandlerTable GetExecuteHandlers() { return GetHandlers<ffi::ExecutionStage::kExecute>(); }

HandlerTable GetInitializeHandlers() { return GetHandlers<ffi::ExecutionStage::kInitialize>(); }

}  // namespace jaxops::cuda
