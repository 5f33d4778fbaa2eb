// Handlers for the tests of the operator library, one of which violates its schema.
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;

// Adds `amount` to each argument, and fails unless that is the memory of its result.
static ffi::Error AddInPlace(ffi::RemainingArgs xs, ffi::RemainingRets results, double amount) {
  for (size_t i = 0; i < xs.size(); ++i) {
    const Floats result = **results.get<Floats>(i);
    if (result.typed_data() != xs.get<Floats>(i)->typed_data()) {
      return ffi::Error::Internal("an argument is not aliased");
    }
    for (size_t j = 0; j < result.element_count(); ++j) result.typed_data()[j] += amount;
  }
  return ffi::Error::Success();
}

// Copies `x`, and then overwrites it.
static ffi::Error Clobber(Floats x, ffi::Result<Floats> result) {
  for (size_t j = 0; j < x.element_count(); ++j) {
    result->typed_data()[j] = x.typed_data()[j];
    x.typed_data()[j] = 0;
  }
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    add_in_place, AddInPlace,
    ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attr<double>("amount"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(clobber, Clobber, ffi::Ffi::Bind().Arg<Floats>().Ret<Floats>());
