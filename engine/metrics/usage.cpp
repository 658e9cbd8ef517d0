#include "engine/metrics/usage.h"

#include <cstdlib>

#include "base/file.h"

namespace sgang::engine {

// Not getrusage(), which remembers the size of the parent at the fork.
uint64_t peak_memory() {
  const std::string status = read_file("/proc/self/status");
  constexpr std::string_view key = "VmHWM:";
  const size_t at = status.find(key);
  return at == std::string::npos ? 0 : std::strtoull(&status[at + key.size()], nullptr, 10) << 10;
}

}  // namespace sgang::engine
