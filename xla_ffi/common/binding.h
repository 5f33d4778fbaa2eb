// Helpers for binding handlers to XLA's FFI.
#pragma once

#include <exception>
#include <map>
#include <new>
#include <stdexcept>
#include <string>

#include "xla/ffi/api/ffi.h"
#include "xla_ffi/common/decode.h"

namespace jaxops {

// FFI handlers by operator name.
using HandlerTable = std::map<std::string, XLA_FFI_Handler*>;

// Converts exceptions from `body` to errors. An exception that reached XLA would abort the process.
template <class Body>
xla::ffi::Error CatchExceptions(const char* name, const Body& body) {
  using xla::ffi::ErrorCode;
  const auto error = [name](ErrorCode code, const char* what) {
    return xla::ffi::Error(code, std::string("jaxops.") + name + ": " + what);
  };
  try {
    body();
    return xla::ffi::Error::Success();
  } catch (const std::invalid_argument& exception) {
    return error(ErrorCode::kInvalidArgument, exception.what());
  } catch (const std::bad_alloc&) {
    return error(ErrorCode::kResourceExhausted, "out of memory");
  } catch (const std::exception& exception) {
    return error(ErrorCode::kInternal, exception.what());
  } catch (...) {
    return error(ErrorCode::kUnknown, "unknown exception");
  }
}

template <class T>
T GetValueOrThrow(const xla::ffi::ErrorOr<T>& value) {
  if (!value) throw std::invalid_argument(value.error().message());
  return value.value();
}

}  // namespace jaxops
