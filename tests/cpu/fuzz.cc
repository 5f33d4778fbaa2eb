// Usage: fuzz FIRST_SEED COUNT [two-dtypes]. Prints how many calls accepted and rejected their
// indices.
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "tests/cpu/fuzz_case.h"
#include "tests/cpu/message_case.h"
#include "xla_ffi/cpu/plan/machine.h"
#include "xla_ffi/cpu/runtime/isa.h"

// Each case has a random machine with small caches, so that small problems reach every plan.
static jaxops::cpu::Machine machine;
const jaxops::cpu::Machine& jaxops::cpu::GetMachine() { return machine; }

namespace jaxops::fuzz {
namespace {

bool RunCase(uint64_t seed, bool has_two_dtypes) {
  Random random(seed);
  const int64_t cache_bytes = 256 << random.NextBelow(13);
  machine = {.l2_bytes = cache_bytes,
             .l3_bytes = cache_bytes * (4 + random.NextBelow(30)),
             .has_fast_gathers = random.IsOneIn(2),
             .tuning = random.IsOneIn(2) ? cpu::kIntelTuning : cpu::kDefaultTuning};
  const auto isas = cpu::GetSupportedIsas();
  cpu::SelectIsa(isas[random.NextBelow(isas.size())]);
  const DType other = has_two_dtypes ? DType::kBF16 : DType(random.NextBelow(8));
  const DType dtype = random.IsOneIn(has_two_dtypes ? 4 : 2) ? other : DType::kF32;
  const Corruption corruption = random.IsOneIn(2)   ? Corruption::kNone
                                : random.IsOneIn(4) ? Corruption::kInRange
                                                    : Corruption::kOutOfRange;

  // After in-range corruption, two entries may share a slot and would race to write it.
  std::vector<std::jthread> threads;
  const cpu::Executor executor{corruption == Corruption::kInRange ? 1 : 1 + random.NextBelow(4),
                               [&](std::function<void()> task) { threads.emplace_back(task); }};
  if (seed % 8 == 7 && IsRealFloating(dtype)) {
    return random.IsOneIn(3) ? MessageCase<int64_t>(random, dtype, executor).Run(corruption)
                             : MessageCase<int32_t>(random, dtype, executor).Run(corruption);
  }
  return random.IsOneIn(3) ? FuzzCase<int64_t>(random, dtype, corruption, executor).Run()
                           : FuzzCase<int32_t>(random, dtype, corruption, executor).Run();
}

}  // namespace
}  // namespace jaxops::fuzz

int main(int argc, char** argv) {
  const int first = std::atoi(argv[1]), count = std::atoi(argv[2]);
  int accepted_count = 0;
  for (int seed = first; seed < first + count; ++seed) {
    // The last line identifies the seed at which a sanitizer or an exception stopped the run.
    std::fprintf(stderr, "seed %d\n", seed);
    accepted_count += jaxops::fuzz::RunCase(seed, argc > 3);
  }
  std::printf("%d %d\n", accepted_count, count - accepted_count);
}
