// The properties of the processor model that plans depend on. The number of cores is not among
// them: a plan fixes the order of every sum, and a container may report cores that it cannot use.
#pragma once

#include <cstdint>

#include "xla_ffi/cpu/plan/tuning.h"

namespace jaxops::cpu {

struct Machine {
  int64_t l2_bytes;       // Of one core.
  int64_t l3_bytes;       // A larger array is assumed to be read from main memory.
  bool has_fast_gathers;  // Whether a vector gather is faster than as many scalar loads.
  Tuning tuning;
};

const Machine& GetMachine();

}  // namespace jaxops::cpu
