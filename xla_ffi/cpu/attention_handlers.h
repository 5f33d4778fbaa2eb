// The handlers of fused attention. decode_attention.h lists their buffers.
#pragma once

#include <vector>

#include "xla_ffi/common/decode_attention.h"
#include "xla_ffi/cpu/attention.h"
#include "xla_ffi/cpu/context.h"

namespace jaxops::cpu {

template <AttentionPass kPass>
void RunAttention(const Context& context) {
  std::vector<Buffer> operands, results;
  // Operand 0 is the guard.
  for (size_t i = 1; i < context.operands.size(); ++i) operands.push_back(context.GetOperand(i));
  for (size_t i = 0; i < context.results.size(); ++i) results.push_back(*context.GetResult(i));
  const AttentionCall call =
      DecodeAttention(kPass, context.GetAttribute<bool>("is_additive"), operands, results);
  const AttentionConfig& config = call.config;
  RunBatch(context, call, config.head_count * (config.width + config.value_width),
           [](const auto& problem, int64_t, const Executor& executor) {
             return Attend(problem, executor);
           });
}

}  // namespace jaxops::cpu
