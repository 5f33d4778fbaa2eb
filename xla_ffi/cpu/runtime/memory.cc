#include "xla_ffi/cpu/runtime/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <utility>

#include "xla_ffi/common/portable.h"

namespace jaxops::cpu {
namespace {

// Caches freed scratch allocations that consist of whole huge pages.
class HugePageCache {
 public:
  static HugePageCache& GetInstance() {
    // Never destroyed, since XLA's threads may outlive static objects.
    static HugePageCache* const cache = new HugePageCache;
    return *cache;
  }

  // Returns a cached allocation of exactly `bytes`, or null.
  std::byte* Remove(int64_t bytes) {
    const std::scoped_lock lock(mutex_);
    for (Allocation& allocation : allocations_) {
      if (allocation.bytes == bytes) return std::exchange(allocation, {}).memory;
    }
    return nullptr;
  }

  // Returns the memory that the caller must free: an evicted allocation, `memory` itself, or null.
  std::byte* Insert(std::byte* memory, int64_t bytes) {
    if (bytes % kHugePageBytes != 0 || bytes > kMaxBytes) return memory;
    const std::scoped_lock lock(mutex_);
    Allocation displaced{memory, bytes};
    for (Allocation& allocation : allocations_) {
      if (displaced.memory) std::swap(displaced, allocation);
    }
    return displaced.memory;
  }

 private:
  static constexpr int64_t kMaxBytes = 8 << 20;

  struct Allocation {
    std::byte* memory;
    int64_t bytes;
  };

  std::mutex mutex_;
  Allocation allocations_[4] = {};  // Most recent first.
};

}  // namespace

void AdviseHugePages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  const auto address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (address + kHugePageBytes - 1) / kHugePageBytes * kHugePageBytes;
  const uintptr_t end = (address + bytes) / kHugePageBytes * kHugePageBytes;
  // Only a hint, so errors are ignored.
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

Scratch::Scratch(int64_t bytes) {
  // Only physically contiguous memory maps evenly onto the sets of L2.
  const int64_t alignment = bytes >= kHugePageBytes / 8 ? kHugePageBytes : kCacheLineBytes;
  bytes = CeilDiv(std::max<int64_t>(bytes, 1), alignment) * alignment;
  std::byte* memory =
      alignment == kHugePageBytes ? HugePageCache::GetInstance().Remove(bytes) : nullptr;
  if (!memory) {
    memory = static_cast<std::byte*>(std::aligned_alloc(alignment, bytes));
    if (!memory) throw std::bad_alloc();
    AdviseHugePages(memory, bytes);
  }
  memory_ = {memory, Deleter{bytes}};
}

void Scratch::Deleter::operator()(std::byte* memory) const {
  std::free(HugePageCache::GetInstance().Insert(memory, bytes));
}

}  // namespace jaxops::cpu
