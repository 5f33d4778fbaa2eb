// The buffer in which a kernel that cannot throw records a failed index check.
#pragma once

#include <cstdint>

#include "xla_ffi/common/index_check.h"
#include "xla_ffi/common/portable.h"

namespace jaxops {

// A flag with release and acquire semantics, which a kernel sets while the host may be reading it.
class AtomicFlag {
 public:
  JAXOPS_HOST_DEVICE bool Get() const {
#ifdef __CUDA_ARCH__
    return *const_cast<const volatile int32_t*>(&value_);
#else
    return __atomic_load_n(&value_, __ATOMIC_ACQUIRE);
#endif
  }

  JAXOPS_HOST_DEVICE void Set(bool value) {
#ifdef __CUDA_ARCH__
    __threadfence_system();
    *const_cast<volatile int32_t*>(&value_) = value;
#else
    __atomic_store_n(&value_, value, __ATOMIC_RELEASE);
#endif
  }

 private:
  int32_t value_ = 0;
};

// Keeps the last kLength characters of a string, since file paths differ at their ends.
struct TruncatedString {
  static constexpr int kLength = 63;
  char characters[kLength + 1];

  JAXOPS_HOST_DEVICE void Assign(const char* text) {
    int length = 0;
    while (text[length] != '\0') ++length;
    const int skipped = length > kLength ? length - kLength : 0;
    for (int i = skipped; i <= length; ++i) characters[i - skipped] = text[i];
  }
};

struct Launch {
  const char* kernel;  // In host memory. A kernel only copies the pointer.
  int32_t device;
  uintptr_t stream;
  int64_t site;  // Identifies the Python source lines that traced the call.
  uint64_t generation = 0;
};

struct Assertion {
  AtomicFlag is_written;
  IndexCheck check;
  TruncatedString file, function;
  int32_t line;
  int32_t block, thread;
  Launch launch;  // A copy, because a replayed launch may have been evicted from the log.
};

// A launch records at most one failure, in the slot `generation % kSlotCount`. So the device needs
// no atomic operation on host memory.
struct AssertionBuffer {
  static constexpr int kSlotCount = 64;

  AtomicFlag is_unread;
  Assertion slots[kSlotCount];
};

// Records the failures of one launch.
struct Recorder {
  AssertionBuffer* buffer;
  Launch launch;

  // Keeps an earlier failure in the slot, which is more likely the root cause.
  JAXOPS_HOST_DEVICE void Record(const IndexCheck& check, SourceLocation location, int32_t block,
                                 int32_t thread) const {
    Assertion& slot = buffer->slots[launch.generation % AssertionBuffer::kSlotCount];
    if (!slot.is_written.Get()) {
      slot.check = check;
      slot.file.Assign(location.file);
      slot.function.Assign(location.function);
      slot.line = location.line;
      slot.block = block;
      slot.thread = thread;
      slot.launch = launch;
      slot.is_written.Set(true);
    }
    buffer->is_unread.Set(true);
  }
};

}  // namespace jaxops
