#include "launcher/host/memory_kills.h"

#include "base/error.h"
#include "base/text.h"

namespace sgang::host {
namespace {

std::vector<std::string> lines_if_there(const fs::path& path) {
  try {
    return split(read_file(path), '\n');
  } catch (const Error&) {
    return {};
  }
}

}  // namespace

MemoryKills::MemoryKills(const fs::path& root) : counter_(root / "proc/vmstat") {
  // "0::/path" in cgroup v2, and "4:memory:/path" in v1.
  for (const std::string& line : lines_if_there(root / "proc/self/cgroup")) {
    const std::vector<std::string> fields = split(line, ':');
    // Where Slurm makes no cgroups, a job shares slurmd's with all the others.
    if (fields.size() != 3 || fields[2].find("/step_") == std::string::npos) continue;
    if (!fields[1].empty() && fields[1] != "memory") continue;
    const fs::path file = root / "sys/fs/cgroup" / fields[1] / fields[2].substr(1) /
                          (fields[1].empty() ? "memory.events" : "memory.oom_control");
    if (::access(file.c_str(), R_OK) != 0) continue;
    counter_ = file;
    own_ = true;
  }
  before_ = count();
}

uint64_t MemoryKills::count() const {
  constexpr std::string_view key = "oom_kill ";
  for (const std::string& line : lines_if_there(counter_)) {
    if (line.starts_with(key)) return to_number<uint64_t>(line.substr(key.size())).value_or(0);
  }
  return 0;
}

bool MemoryKills::explain(bool killed) const { return (own_ || killed) && count() > before_; }

}  // namespace sgang::host
