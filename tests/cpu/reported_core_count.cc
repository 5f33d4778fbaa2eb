// A preloaded library that makes sysconf report the processor count in REPORTED_CORE_COUNT, as it
// does in a container on a larger host.
#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>

extern "C" long sysconf(int name) {
  if (name == _SC_NPROCESSORS_CONF) return std::atol(std::getenv("REPORTED_CORE_COUNT"));
  return reinterpret_cast<long (*)(int)>(dlsym(RTLD_NEXT, "sysconf"))(name);
}
