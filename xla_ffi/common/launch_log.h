// The most recent launches of one backend, and their failed assertions.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <vector>

#include "xla_ffi/common/assertions.h"

namespace jaxops {

class LaunchLog {
 public:
  static LaunchLog& GetInstance();

  // Moves the assertions to memory that a device can write. Call it before the first launch.
  void UseBuffer(AssertionBuffer* buffer) { buffer_ = buffer; }

  // Assigns the next generation to `launch`, and logs it.
  Recorder Add(Launch launch);

  // Oldest first.
  std::vector<Launch> GetLaunches() const;

  bool HasUnreadAssertions() const { return buffer_.load()->is_unread.Get(); }

  // Returns them oldest first, and marks them as read. `clear` also removes them from the buffer.
  std::vector<Assertion> GetAssertions(bool clear);

 private:
  mutable std::mutex mutex_;
  uint64_t generation_count_ = 0;
  std::array<Launch, 1024> launches_ = {};
  AssertionBuffer default_buffer_ = {};
  std::atomic<AssertionBuffer*> buffer_ = &default_buffer_;
};

}  // namespace jaxops
