// Compiled once for each instruction set. JAXOPS_ISA is the name of its namespace.
#include "xla_ffi/cpu/simd/messages.h"

namespace jaxops::cpu::JAXOPS_ISA {

MessageKernel SelectMessageKernel(const MessageProduct& product) {
  switch (product.dtype) {
    case DType::kF16:
      return SelectElementKernel<Float16>(product);
    case DType::kBF16:
      return SelectElementKernel<BFloat16>(product);
    case DType::kF32:
      return SelectElementKernel<NativeElement<float>>(product);
    default:
      return SelectElementKernel<NativeElement<double>>(product);
  }
}

}  // namespace jaxops::cpu::JAXOPS_ISA
