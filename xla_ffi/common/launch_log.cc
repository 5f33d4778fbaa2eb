#include "xla_ffi/common/launch_log.h"

#include <algorithm>

namespace jaxops {

LaunchLog& LaunchLog::GetInstance() {
  // Never destroyed, since XLA's threads may outlive static objects.
  static LaunchLog* const log = new LaunchLog;
  return *log;
}

Recorder LaunchLog::Add(Launch launch) {
  const std::scoped_lock lock(mutex_);
  launch.generation = generation_count_++;
  launches_[launch.generation % launches_.size()] = launch;
  return {buffer_, launch};
}

std::vector<Launch> LaunchLog::GetLaunches() const {
  const std::scoped_lock lock(mutex_);
  std::vector<Launch> launches;
  const uint64_t first =
      generation_count_ - std::min<uint64_t>(generation_count_, launches_.size());
  for (uint64_t generation = first; generation < generation_count_; ++generation) {
    launches.push_back(launches_[generation % launches_.size()]);
  }
  return launches;
}

std::vector<Assertion> LaunchLog::GetAssertions(bool clear) {
  const std::scoped_lock lock(mutex_);
  AssertionBuffer& buffer = *buffer_;
  // Cleared before the scan, so that a concurrent failure leaves it set.
  buffer.is_unread.Set(false);
  std::vector<Assertion> written;
  for (Assertion& slot : buffer.slots) {
    if (!slot.is_written.Get()) continue;
    written.push_back(slot);
    if (clear) slot.is_written.Set(false);
  }
  std::ranges::sort(written, {},
                    [](const Assertion& assertion) { return assertion.launch.generation; });
  return written;
}

}  // namespace jaxops
