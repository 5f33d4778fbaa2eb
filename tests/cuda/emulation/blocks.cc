// Runs each CUDA thread as a fiber. A warp runs until the next barrier before another starts, and
// the order flips from block to block, so a missing barrier gives wrong results in one of the
// orders.
#include <cuda_runtime.h>
#include <dlfcn.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <mutex>
#include <set>
#include <span>

namespace emulation {
namespace {

constexpr unsigned kWarpSize = 32;
constexpr unsigned kMaxThreads = 256;

enum class State { kDone, kAtBarrier, kAtShuffle, kReady };

struct Fiber {
  void* registers[5];
  State state;
  unsigned line;
  uint32_t sent;
  alignas(64) std::byte stack[64 << 10];
};

Fiber fibers[kMaxThreads];
void* scheduler[5];
std::function<void()> kernel_body;
uint32_t published[kWarpSize];  // Of the warp that is running.
bool is_reversed;

// Not swapcontext, which makes a system call each time.
[[gnu::noinline, gnu::no_sanitize_address]] void JumpToContext(void** to) {
  __builtin_longjmp(to, 1);
}

[[gnu::noipa, gnu::no_sanitize_address]] void SwitchContext(void** from, void** to) {
  if (__builtin_setjmp(from) == 0) JumpToContext(to);
}

void Yield(State state) {
  fibers[threadIdx.x].state = state;
  SwitchContext(fibers[threadIdx.x].registers, scheduler);
}

void RunFiber() {
  for (;;) {
    Yield(State::kDone);
    kernel_body();
  }
}

[[gnu::noipa, gnu::no_sanitize_address]] void StartFiber(Fiber& fiber) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack, 0, sizeof(fiber.stack)};
  makecontext(&context, RunFiber, 0);
  if (__builtin_setjmp(scheduler) == 0) setcontext(&context);
}

unsigned GetScheduledIndex(unsigned i, unsigned count) { return is_reversed ? count - 1 - i : i; }

void RunWarpToBarrier(unsigned first) {
  for (;;) {
    unsigned shuffling_count = 0;
    for (unsigned lane = 0; lane < kWarpSize; ++lane) {
      threadIdx.x = first + GetScheduledIndex(lane, kWarpSize);
      Fiber& fiber = fibers[threadIdx.x];
      if (fiber.state != State::kDone) SwitchContext(scheduler, fiber.registers);
      shuffling_count += fiber.state == State::kAtShuffle;
    }
    if (shuffling_count == 0) return;
    if (shuffling_count != kWarpSize) Fail("only part of a warp joined a shuffle");
    for (unsigned lane = 0; lane < kWarpSize; ++lane) published[lane] = fibers[first + lane].sent;
  }
}

void RunBlock(std::span<Fiber> block) {
  for (Fiber& fiber : block) fiber.state = State::kReady;
  do {
    const unsigned warp_count = block.size() / kWarpSize;
    for (unsigned warp = 0; warp < warp_count; ++warp) {
      RunWarpToBarrier(GetScheduledIndex(warp, warp_count) * kWarpSize);
    }
    for (const Fiber& fiber : block) {
      if (fiber.state != block[0].state ||
          (fiber.state == State::kAtBarrier && fiber.line != block[0].line)) {
        Fail("only part of a block joined a barrier");
      }
    }
  } while (block[0].state != State::kDone);
}

// Appends the kernel's offset in the module to the file that JAXOPS_LAUNCHED names.
void RecordLaunch(const void* kernel) {
  static std::set<const void*> seen;
  const char* path = std::getenv("JAXOPS_LAUNCHED");
  Dl_info module;
  if (path && seen.insert(kernel).second && dladdr(kernel, &module)) {
    const auto offset = static_cast<const char*>(kernel) - static_cast<char*>(module.dli_fbase);
    std::ofstream(path, std::ios::app) << offset << '\n';
  }
}

}  // namespace

void Fail(const char* message) {
  std::fprintf(stderr, "emulation: %s\n", message);
  std::abort();
}

void Launch(const void* kernel, dim3 grid, unsigned block_size, std::function<void()> body) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  static unsigned started_count = 0;
  const uint64_t block_count = uint64_t{grid.x} * grid.y * grid.z;
  if (block_count == 0 || std::max(grid.y, grid.z) > JAXOPS_MAX_GRID_SIZE) Fail("invalid grid");
  if (block_size % kWarpSize != 0 || block_size > kMaxThreads) Fail("invalid block size");
  for (; started_count < block_size; ++started_count) {
    StartFiber(fibers[threadIdx.x = started_count]);
  }
  RecordLaunch(kernel);
  kernel_body = std::move(body);
  gridDim = grid;
  blockDim = block_size;
  const bool are_blocks_reversed = is_reversed;
  for (uint64_t i = 0; i < block_count; ++i) {
    const uint64_t block = are_blocks_reversed ? block_count - 1 - i : i;
    blockIdx = dim3(block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y);
    is_reversed = !is_reversed;
    RunBlock({fibers, block_size});
  }
}

void JoinBlock(std::source_location where) {
  fibers[threadIdx.x].line = where.line();
  Yield(State::kAtBarrier);
}

const uint32_t* JoinWarp(uint32_t value) {
  fibers[threadIdx.x].sent = value;
  Yield(State::kAtShuffle);
  return published;
}

}  // namespace emulation

bool __any_sync(unsigned, bool vote) {
  return std::ranges::any_of(std::span(emulation::JoinWarp(vote), emulation::kWarpSize),
                             std::identity());
}
