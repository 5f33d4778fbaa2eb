#include "xla_ffi/cpu/plan/machine.h"

#include <unistd.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace jaxops::cpu {
namespace {

constexpr int64_t kFallbackL2Bytes = 1 << 20;

// The usable part of L3. The reported size grows with the number of cores, and includes what other
// cores and other virtual machines occupy. AMD's L3 has kept its size while its L2 has grown.
constexpr int64_t kIntelL3ToL2Ratio = 32;
constexpr int64_t kDefaultL3Bytes = 12 << 20;

int64_t DetectL2Bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  if (const int64_t bytes = sysconf(_SC_LEVEL2_CACHE_SIZE); bytes > 0) return bytes;
#endif
  return kFallbackL2Bytes;
}

Machine DetectMachine() {
  const int64_t l2_bytes = DetectL2Bytes();
#if defined(__x86_64__)
  if (__builtin_cpu_is("intel")) {
    // The microcode that mitigates Downfall makes gathers slow. Processors with AVX512-FP16, from
    // Sapphire Rapids on, are not affected.
    constexpr unsigned kAvx512Fp16 = 1 << 23;
    unsigned eax, ebx, ecx, edx;
    const bool has_fp16 = __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kAvx512Fp16);
    return {l2_bytes, kIntelL3ToL2Ratio * l2_bytes, has_fp16, kIntelTuning};
  }
#endif
  return {l2_bytes, kDefaultL3Bytes, false, kDefaultTuning};
}

}  // namespace

const Machine& GetMachine() {
  static const Machine machine = DetectMachine();
  return machine;
}

}  // namespace jaxops::cpu
