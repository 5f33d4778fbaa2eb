#pragma once

#include "xla_ffi/common/binding.h"

namespace jaxops::collective {

HandlerTable GetHandlers();

}  // namespace jaxops::collective
