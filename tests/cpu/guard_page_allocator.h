// An allocator whose memory ends at a guard page. AddressSanitizer does not instrument masked
// loads, masked stores and gathers.
#pragma once

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <new>

namespace jaxops::fuzz {

template <class T>
struct GuardPageAllocator {
  using value_type = T;

  T* allocate(size_t count) {
    const size_t bytes = count * sizeof(T), leading_bytes = GetLeadingBytes(count);
    void* const mapped = mmap(nullptr, leading_bytes + bytes + kPageBytes, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) throw std::bad_alloc();
    std::byte* const data = static_cast<std::byte*>(mapped) + leading_bytes;
    if (mprotect(data + bytes, kPageBytes, PROT_NONE) != 0) throw std::bad_alloc();
    ASAN_POISON_MEMORY_REGION(mapped, leading_bytes);
    return reinterpret_cast<T*>(data);
  }

  void deallocate(T* data, size_t count) {
    const size_t leading_bytes = GetLeadingBytes(count);
    std::byte* const mapped = reinterpret_cast<std::byte*>(data) - leading_bytes;
    ASAN_UNPOISON_MEMORY_REGION(mapped, leading_bytes);
    munmap(mapped, leading_bytes + count * sizeof(T) + kPageBytes);
  }

  bool operator==(const GuardPageAllocator&) const = default;

 private:
  static inline const size_t kPageBytes = sysconf(_SC_PAGESIZE);

  static size_t GetLeadingBytes(size_t count) {
    return 2 * kPageBytes - count * sizeof(T) % kPageBytes;
  }
};

}  // namespace jaxops::fuzz
