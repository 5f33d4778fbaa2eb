// Selects among the builds of simd/kernels.cc at run time.
#pragma once

#include <string>
#include <vector>

#include "xla_ffi/common/dtype.h"
#include "xla_ffi/cpu/kernels.h"
#include "xla_ffi/cpu/message_kernels.h"

namespace jaxops::cpu {

// The instruction sets that this processor supports, fastest first. The first is the default.
std::vector<std::string> GetSupportedIsas();

std::string GetActiveIsa();

// Throws std::invalid_argument for an unsupported `name`. Must not be called while kernels run.
void SelectIsa(const std::string& name);

const Kernels& GetKernels(DType type);

MessageKernel SelectMessageKernel(const MessageProduct& product);

}  // namespace jaxops::cpu
