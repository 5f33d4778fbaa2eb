// Compiled once for each instruction set. JAXOPS_ISA is the name of its namespace.
#include "xla_ffi/cpu/kernels.h"

#include "xla_ffi/cpu/simd/table.h"

namespace jaxops::cpu::JAXOPS_ISA {

const Kernels& GetKernels(DType type) {
  switch (type) {
    case DType::kF16:
      return kKernels<Float16>;
    case DType::kBF16:
      return kKernels<BFloat16>;
    case DType::kF32:
      return kExtendedKernels<NativeElement<float>>;
    case DType::kF64:
      return kExtendedKernels<NativeElement<double>>;
    case DType::kC64:
      return kKernels<NativeElement<float, 2>>;
    case DType::kC128:
      return kKernels<NativeElement<double, 2>>;
    case DType::kS32:
      return kKernels<NativeElement<uint32_t>>;
    case DType::kS64:
      return kKernels<NativeElement<uint64_t>>;
  }
  __builtin_unreachable();
}

}  // namespace jaxops::cpu::JAXOPS_ISA
