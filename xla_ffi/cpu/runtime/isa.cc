#include "xla_ffi/cpu/runtime/isa.h"

#include <algorithm>
#include <stdexcept>

namespace jaxops::cpu {
namespace {

struct Isa {
  std::string name;
  const Kernels& (*get_kernels)(DType);
  MessageKernelSelector* select_message_kernel;
};

std::vector<Isa> DetectIsas() {
  std::vector<Isa> isas;
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA has F16C, which older compilers cannot query.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    isas.push_back({"avx512", avx512::GetKernels, avx512::SelectMessageKernel});
  }
  if (has_avx2) isas.push_back({"avx2", avx2::GetKernels, avx2::SelectMessageKernel});
#endif
#if defined(__aarch64__)
  isas.push_back({"neon", baseline::GetKernels, baseline::SelectMessageKernel});
#else
  isas.push_back({"baseline", baseline::GetKernels, baseline::SelectMessageKernel});
#endif
  return isas;
}

const std::vector<Isa> kIsas = DetectIsas();
const Isa* active_isa = &kIsas.front();

}  // namespace

std::vector<std::string> GetSupportedIsas() {
  std::vector<std::string> names;
  for (const Isa& isa : kIsas) names.push_back(isa.name);
  return names;
}

std::string GetActiveIsa() { return active_isa->name; }

void SelectIsa(const std::string& name) {
  const auto match = std::ranges::find(kIsas, name, &Isa::name);
  if (match == kIsas.end()) {
    std::string expected;
    for (const Isa& isa : kIsas) expected += (expected.empty() ? "" : ", ") + isa.name;
    throw std::invalid_argument("expected a supported instruction set (" + expected + "), got " +
                                name);
  }
  active_isa = &*match;
}

const Kernels& GetKernels(DType type) { return active_isa->get_kernels(type); }

MessageKernel SelectMessageKernel(const MessageProduct& product) {
  return active_isa->select_message_kernel(product);
}

void ThrowInvalidIndex() { throw InvalidIndexError(); }

}  // namespace jaxops::cpu
