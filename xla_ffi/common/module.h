// The Python bindings that the extension modules of all backends share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include <string>
#include <vector>

#include "xla_ffi/common/binding.h"
#include "xla_ffi/common/launch_log.h"

namespace jaxops {

inline nanobind::dict ConvertToPython(const Launch& launch) {
  nanobind::dict record;
  record["kernel"] = launch.kernel;
  record["device"] = launch.device;
  record["stream"] = launch.stream;
  record["generation"] = launch.generation;
  record["site"] = launch.site;
  return record;
}

inline nanobind::dict ConvertToPython(const Assertion& assertion) {
  nanobind::dict record;
  record["condition"] = assertion.check.FormatCondition();
  record["message"] = assertion.check.FormatMessage();
  record["value"] = assertion.check.value;
  record["bounds"] = nanobind::make_tuple(assertion.check.low, assertion.check.high);
  record["file"] = std::string(assertion.file.characters);
  record["function"] = std::string(assertion.function.characters);
  record["line"] = assertion.line;
  record["block"] = assertion.block;
  record["thread"] = assertion.thread;
  record["launch"] = ConvertToPython(assertion.launch);
  return record;
}

template <class Record>
nanobind::list ConvertToPython(const std::vector<Record>& records) {
  nanobind::list list;
  for (const Record& record : records) list.append(ConvertToPython(record));
  return list;
}

inline nanobind::dict ConvertToPython(const HandlerTable& handlers) {
  nanobind::dict capsules;
  for (const auto& [name, handler] : handlers) {
    capsules[name.c_str()] = nanobind::capsule(reinterpret_cast<void*>(handler));
  }
  return capsules;
}

inline void DefineBackend(nanobind::module_& module, const HandlerTable& handlers) {
  namespace nb = nanobind;

  module.attr("HANDLERS") = ConvertToPython(handlers);
  module.attr("FFI_API_VERSION") = nb::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);

  module.def("has_unread_assertions",
             [] { return LaunchLog::GetInstance().HasUnreadAssertions(); });
  module.def("assertions", [](bool clear) {
    return ConvertToPython(LaunchLog::GetInstance().GetAssertions(clear));
  });
  module.def("launches", [] { return ConvertToPython(LaunchLog::GetInstance().GetLaunches()); });
}

}  // namespace jaxops
