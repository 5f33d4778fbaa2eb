// The kernel table for one element type.
#pragma once

#include "xla_ffi/cpu/kernels.h"
#include "xla_ffi/cpu/simd/element.h"
#include "xla_ffi/cpu/simd/elementwise.h"
#include "xla_ffi/cpu/simd/sddmm.h"
#include "xla_ffi/cpu/simd/softmax.h"
#include "xla_ffi/cpu/simd/spmm.h"
#include "xla_ffi/cpu/simd/spmm_scatter.h"
#include "xla_ffi/cpu/simd/spmm_sddmm.h"
#include "xla_ffi/cpu/simd/swap_axes.h"

namespace jaxops::cpu::JAXOPS_ISA {

template <class E>
constexpr decltype(Kernels::spmm_minmax) kSpmmMinMax = SpmmMinMax<E>;

template <class Real>
constexpr decltype(Kernels::spmm_minmax) kSpmmMinMax<NativeElement<Real, 2>> = nullptr;

template <class E>
constexpr Kernels kKernels = {
    .lanes = E::kLanes / E::kParts,
    .max_vectors = kMaxVectors<E>,
    .can_prefetch_alternate_lines = kMinimalPrefetch<E> == PrefetchMode::kAlternateLines,
    .spmm = Spmm<E, false>,
    .spmm_minmax = kSpmmMinMax<E>,
    .sddmm = Sddmm<E>,
    .find_max_index = FindMaxIndex,
    .widen = Widen<E>,
    .apply_epilogue = ApplyEpilogue<E>,
    .add = Add<E>,
    .copy = Copy<E>,
    .swap_axes = SwapAxes<E::kStoredBytes * E::kParts>,
};

// Adds the kernels that only float32 and float64 have.
template <class E>
constexpr Kernels kExtendedKernels = [] {
  Kernels kernels = kKernels<E>;
  kernels.softmax = Softmax<typename E::Sum>;
  kernels.softmax_tangent = SoftmaxTangent<typename E::Sum>;
  kernels.max_inode_vectors = kMaxInodeVectors;
  kernels.spmm_inodes = Spmm<E, true>;
  kernels.spmm_sddmm = SpmmSddmm<E>;
  kernels.spmm_sddmm_indexed = SpmmSddmmIndexed<E>;
  kernels.spmm_scatter = SpmmScatter<E>;
  kernels.spmm_scatter_sddmm = SpmmScatterSddmm<E>;
  return kernels;
}();

}  // namespace jaxops::cpu::JAXOPS_ISA
