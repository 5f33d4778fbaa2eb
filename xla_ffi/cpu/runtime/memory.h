// Scratch memory and huge pages.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>

namespace jaxops::cpu {

inline constexpr int64_t kCacheLineBytes = 64;
inline constexpr int64_t kHugePageBytes = 2 << 20;

// Large buffers consist of fresh pages in every call, and 4 KiB page faults take longer than the
// product. Call this before the first write to one.
void AdviseHugePages(void* data, int64_t bytes);

// Uninitialized heap memory. Large allocations are cached for the next call, since page faults take
// longer than filling the pages.
class Scratch {
 public:
  Scratch() = default;
  explicit Scratch(int64_t bytes);

  std::byte* get() const { return memory_.get(); }

 private:
  struct Deleter {
    int64_t bytes;
    void operator()(std::byte* memory) const;
  };

  std::unique_ptr<std::byte, Deleter> memory_{nullptr, Deleter{0}};
};

// The calling thread's buffer of type T, initially uninitialized. Any task that the thread runs may
// overwrite it.
template <class T>
T& GetThreadLocalBuffer() {
  static thread_local const Scratch storage(sizeof(T));
  static thread_local T* const buffer = new (storage.get()) T;
  return *buffer;
}

}  // namespace jaxops::cpu
