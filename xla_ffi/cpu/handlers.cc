// Binds the CPU operations to XLA. A sparse handler takes the guard, and then the buffers that its
// function here names. To add an operator, write such a function and list it in kTargets.
#include "xla_ffi/cpu/handlers.h"

#include <algorithm>
#include <initializer_list>
#include <type_traits>
#include <utility>

#include "xla_ffi/cpu/algebra_handlers.h"
#include "xla_ffi/cpu/attention_handlers.h"
#include "xla_ffi/cpu/context.h"
#include "xla_ffi/cpu/message_handlers.h"
#include "xla_ffi/cpu/operations.h"
#include "xla_ffi/cpu/runtime/memory.h"

namespace jaxops::cpu {
namespace {

namespace ffi = xla::ffi;

// Folds the innermost batch dimensions of vectors that share a matrix into the width of one
// column-major problem.
SpmmCall FoldBatchIntoWidth(SpmmCall call) {
  if (call.width != 1 || call.batch.size == 0) return call;
  BatchedIndex& index = call.csr_index;
  Batch& batch = call.batch;
  const auto matrix_buffers = {&index.indptr,           &index.indices,
                               &index.value_indices,    &call.csc_index.indptr,
                               &call.csc_index.indices, &call.values};
  const auto is_batched = [](const BatchedBuffer* buffer) { return buffer->batched_dims_mask & 1; };
  while (is_batched(&call.b) && std::ranges::none_of(matrix_buffers, is_batched)) {
    const int64_t size = batch.dims[0];
    for (BatchedBuffer* buffer : matrix_buffers) buffer->batched_dims_mask >>= 1;
    for (BatchedBuffer* buffer : {&call.b, &call.out}) {
      *buffer = {buffer->data, buffer->array_bytes * size, buffer->batched_dims_mask >> 1};
    }
    std::shift_left(batch.dims, batch.dims + batch.rank--, 1);
    batch.size /= size;
    call.width *= size;
    call.column_major = true;
  }
  return call;
}

void RunSpmmCall(const Context& context, const SpmmCall& call) {
  RunBatch(context, call, call.width, [](const auto& problem, int64_t, const Executor& executor) {
    return Spmm(problem, executor);
  });
}

void RunSpmm(const Context& context, Buffer indptr, Buffer indices, Buffer value_indices,
             Buffer csc_indptr, Buffer csc_indices, Buffer values, Buffer b, Result out) {
  const IndexOperands csr_index{indptr, indices, value_indices};
  const IndexOperands csc_index{csc_indptr, csc_indices, std::nullopt};
  RunSpmmCall(context, FoldBatchIntoWidth(DecodeSpmm(csr_index, csc_index, values, b, *out)));
}

void RunAddmm(const Context& context, Buffer indptr, Buffer indices, Buffer value_indices,
              Buffer values, Buffer b, Buffer c, Buffer alpha, Buffer beta, Result out) {
  RunSpmmCall(context,
              DecodeAddmm({indptr, indices, value_indices}, values, b, c, alpha, beta, *out));
}

void RunMinMax(const Context& context, Buffer indptr, Buffer indices, Buffer value_indices,
               Buffer values, Buffer b, Result out, Result arg_indices) {
  RunSpmmCall(context, DecodeSpmmMinMax({indptr, indices, value_indices}, values, b,
                                        context.GetAttribute<bool>("is_max"), *out, *arg_indices));
}

void RunSddmm(const Context& context, Buffer indptr, Buffer indices, Buffer value_indices, Buffer u,
              Buffer v, Result out) {
  const SddmmCall call = DecodeSddmm({indptr, indices, value_indices}, u, v, *out);
  RunBatch(context, call, call.width, [](const auto& problem, int64_t, const Executor& executor) {
    return Sddmm(problem, executor);
  });
}

// The compressed indices are those of the transpose.
void RunPullback(const Context& context, Buffer indptr, Buffer indices, Buffer value_indices,
                 Buffer csc_indptr, Buffer csc_indices, Buffer values, Buffer cotangent, Buffer b,
                 Result values_gradient, Result b_gradient) {
  const IndexOperands csr_index{indptr, indices, value_indices};
  const IndexOperands csc_index{csc_indptr, csc_indices, std::nullopt};
  const SpmmCall spmm = DecodeSpmm(csr_index, csc_index, values, cotangent, *b_gradient);
  const SddmmCall sddmm = DecodeSddmm(csr_index, b, cotangent, *values_gradient);
  RequireSameBatch(spmm, sddmm);
  const auto solve = [&]<class Index>(const SpmmProblem<Index>& problem, int64_t batch_index,
                                      const Executor& executor) {
    return SpmmAndSddmm(problem, sddmm.GetProblem<Index>(batch_index), executor);
  };
  RunBatch(context, spmm, spmm.width, solve);
}

void RunSoftmaxCall(const Context& context, const IndexOperands& index, Buffer values,
                    std::optional<Buffer> tangents, Buffer out) {
  const SoftmaxCall call =
      DecodeSoftmax(index, values, tangents, context.GetAttribute<int64_t>("column_count"), out);
  RunBatch(context, call, 1, [](const auto& problem, int64_t, const Executor& executor) {
    return Softmax(problem, executor);
  });
}

void RunSoftmax(const Context& context, Buffer indptr, Buffer indices, Buffer value_indices,
                Buffer values, Result out) {
  RunSoftmaxCall(context, {indptr, indices, value_indices}, values, std::nullopt, *out);
}

void RunSoftmaxTangent(const Context& context, Buffer indptr, Buffer indices, Buffer value_indices,
                       Buffer weights, Buffer tangents, Result out) {
  RunSoftmaxCall(context, {indptr, indices, value_indices}, weights, tangents, *out);
}

void RunArgCotangent(const Context& context, Buffer indptr, Buffer indices, Buffer value_indices,
                     Buffer arg_indices, Buffer cotangent, Buffer other, Result out) {
  const ArgCotangentCall call =
      DecodeArgCotangent({indptr, indices, value_indices}, arg_indices, cotangent, other,
                         context.GetAttribute<bool>("of_values"), *out);
  RunBatch(context, call, call.width, [](const auto& problem, int64_t, const Executor& executor) {
    return ScatterArgCotangent(problem, executor);
  });
}

void RunCompress(const Context& context, Buffer row, Buffer col, Buffer mask, Result indptr,
                 Result indices, Result value_indices) {
  const CompressCall call =
      DecodeCompress(row, col, mask, context.GetAttribute<Dims>("shape"),
                     context.GetAttribute<bool>("by_column"), {*indptr, *indices, *value_indices});
  const auto solve = [&]<class Index>(Coordinates<Index> coordinates, int64_t batch_index,
                                      const Executor& executor) {
    if (call.by_column) {
      std::swap(coordinates.row_count, coordinates.column_count);
      std::swap(coordinates.row, coordinates.col);
    }
    return Compress(coordinates, call.out.GetBuffers<Index>(call.batch, batch_index), executor);
  };
  RunBatch(context, call, 1, solve);
}

void RunTranspose(const Context& context, Buffer indptr, Buffer indices, Result out_indptr,
                  Result out_indices, Result out_value_indices) {
  const TransposeCall call =
      DecodeTranspose(indptr, indices, context.GetAttribute<int64_t>("column_count"),
                      {*out_indptr, *out_indices, *out_value_indices});
  const auto solve = [&]<class Index>(const CompressedIndex<Index>& index, int64_t batch_index,
                                      const Executor& executor) {
    return Transpose(index, call.out.GetBuffers<Index>(call.batch, batch_index), executor);
  };
  RunBatch(context, call, 1, solve);
}

// Has no indices, and so takes no guard.
void RunSwapAxes(const Context& context, Buffer x, Result out) {
  const SwapAxesCall call = DecodeSwapAxes(x, *out);
  AdviseHugePages(out->untyped_data(), out->size_bytes());
  const int64_t cost = call.x.array_bytes / kCopyBytesPerCostUnit;
  const auto solve = [&](int64_t batch_index, const Executor& executor) {
    SwapAxes(call.GetProblem(batch_index), executor);
    return true;
  };
  ForEachBatchElement(MakeExecutor(context.pool), call.batch.size, cost, solve);
}

void RunThreads(const Context& context, Result out) {
  RequireDType("out", *out, {ffi::S32});
  RequireShape("out", *out, {});
  *out->typed_data<int32_t>() = context.pool.num_threads();
}

// Calls kRun with the operands after the first kGuardCount, and with the results.
template <auto kRun, size_t kGuardCount = 1>
void CallWithBuffers(const Context& context) {
  [&]<class... Buffers>(void (*run)(const Context&, Buffers...)) {
    constexpr size_t kOperandCount = (size_t{std::is_same_v<Buffers, Buffer>} + ...);
    RequireCount("operands", context.operands.size(), kGuardCount + kOperandCount);
    RequireCount("results", context.results.size(), sizeof...(Buffers) - kOperandCount);
    const auto get_buffer = [&]<size_t I>() {
      if constexpr (I < kOperandCount) {
        return context.GetOperand(kGuardCount + I);
      } else {
        return context.GetResult(I - kOperandCount);
      }
    };
    [&]<size_t... I>(std::index_sequence<I...>) {
      run(context, get_buffer.template operator()<I>()...);
    }(std::index_sequence_for<Buffers...>());
  }(kRun);
}

struct Target {
  const char* name;
  void (*run)(const Context&);

  ffi::Error operator()(ffi::ThreadPool pool, int32_t device, ffi::RemainingArgs operands,
                        ffi::RemainingRets results, ffi::Dictionary attributes) const {
    return CatchExceptions(name, [&] { run({name, pool, device, operands, results, attributes}); });
  }
};

constexpr Target kTargets[] = {
    {"spmm", CallWithBuffers<RunSpmm>},
    {"addmm", CallWithBuffers<RunAddmm>},
    {"spmm_minmax", CallWithBuffers<RunMinMax>},
    {"sddmm", CallWithBuffers<RunSddmm>},
    {"pullback", CallWithBuffers<RunPullback>},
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
    {"scatter_arg_cotangent", CallWithBuffers<RunArgCotangent>},
    {"compress", CallWithBuffers<RunCompress>},
    {"transpose", CallWithBuffers<RunTranspose>},
    {"gather_slots", CallWithBuffers<RunGatherSlots>},
    {"sum_slots", CallWithBuffers<RunSumSlots>},
    {"merge", CallWithBuffers<RunMerge>},
    {"select_rows", CallWithBuffers<RunSelectRows>},
    {"spgemm_pattern", CallWithBuffers<RunSpgemmPattern>},
    {"spgemm_values", CallWithBuffers<RunSpgemmValues>},
    {"swap_axes", CallWithBuffers<RunSwapAxes, 0>},
    {"threads", CallWithBuffers<RunThreads, 0>},
};

template <size_t kTargetIndex>
XLA_FFI_Error* HandleCall(XLA_FFI_CallFrame* frame) {
  static const auto* const handler = ffi::Ffi::Bind()
                                         .Ctx<ffi::ThreadPool>()
                                         .Ctx<ffi::DeviceOrdinal>()
                                         .RemainingArgs()
                                         .RemainingRets()
                                         .Attrs()
                                         .To(kTargets[kTargetIndex])
                                         .release();
  return handler->Call(frame);
}

}  // namespace

HandlerTable GetHandlers() {
  return []<size_t... I>(std::index_sequence<I...>) {
    return HandlerTable{{kTargets[I].name, HandleCall<I>}...};
  }(std::make_index_sequence<std::size(kTargets)>());
}

}  // namespace jaxops::cpu
