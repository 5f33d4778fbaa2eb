#include "xla_ffi/collective/handlers.h"

#include <algorithm>
#include <stdexcept>
#include <string>

#include "xla_ffi/collective/plan.h"

namespace jaxops::collective {
namespace {

namespace ffi = xla::ffi;

// `members` is the concatenation of all subdivisions. `table` receives one Peers for each rank and
// subdivision.
ffi::Error RunPeers(ffi::Buffer<ffi::S32> ranks, ffi::ResultBuffer<ffi::S32> table, Dims members,
                    Dims sizes, Dims roots) {
  return CatchExceptions("peers", [&] {
    const size_t record_count = ranks.element_count() * sizes.size();
    if (roots.size() != sizes.size()) {
      throw std::invalid_argument(
          "expected len(roots) == len(sizes) == " + std::to_string(sizes.size()) + ", got " +
          std::to_string(roots.size()));
    }
    if (table->size_bytes() != record_count * sizeof(Peers)) {
      throw std::invalid_argument("expected a table of " +
                                  std::to_string(record_count * sizeof(Peers)) + " bytes, got " +
                                  std::to_string(table->size_bytes()));
    }
    auto* record = reinterpret_cast<Peers*>(table->typed_data());
    for (size_t i = 0; i < ranks.element_count(); ++i) {
      std::span<const int64_t> remaining(members.begin(), members.size());
      for (size_t s = 0; s < sizes.size(); remaining = remaining.subspan(sizes[s++])) {
        if (size_t(sizes[s]) > remaining.size()) {
          throw std::invalid_argument("expected 0 <= sizes[" + std::to_string(s) +
                                      "] <= " + std::to_string(remaining.size()) +
                                      ", the number of remaining members, got " +
                                      std::to_string(sizes[s]));
        }
        *record++ = GetPeers(remaining.first(sizes[s]), roots[s], ranks.typed_data()[i]);
      }
    }
  });
}

// The result aliases the first operand. The handler only makes XLA wait for the other operands.
ffi::Error RunAfter(ffi::RemainingArgs, Result) { return ffi::Error::Success(); }

XLA_FFI_DEFINE_HANDLER(kPeers, RunPeers,
                       ffi::Ffi::Bind()
                           .Arg<ffi::Buffer<ffi::S32>>()
                           .Ret<ffi::Buffer<ffi::S32>>()
                           .Attr<Dims>("members")
                           .Attr<Dims>("sizes")
                           .Attr<Dims>("roots"));
XLA_FFI_DEFINE_HANDLER(kAfter, RunAfter, ffi::Ffi::Bind().RemainingArgs().Ret<Buffer>());

}  // namespace

HandlerTable GetHandlers() { return {{"peers", kPeers}, {"after", kAfter}}; }

}  // namespace jaxops::collective
