#pragma once

#include "xla_ffi/common/binding.h"

namespace jaxops::cpu {

HandlerTable GetHandlers();

}  // namespace jaxops::cpu
