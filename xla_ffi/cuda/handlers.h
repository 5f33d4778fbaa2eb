#pragma once

#include "xla_ffi/common/binding.h"

namespace jaxops::cuda {

// A handler for each operator, for XLA's execute stage and for its initialize stage.
HandlerTable GetExecuteHandlers();
HandlerTable GetInitializeHandlers();

}  // namespace jaxops::cuda
