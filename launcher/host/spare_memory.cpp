#include "launcher/host/spare_memory.h"

#include "base/error.h"
#include "base/text.h"

namespace sgang::host {
namespace {

std::string text_if_there(const fs::path& path) {
  try {
    return read_file(path);
  } catch (const Error&) {
    return {};
  }
}

// From lines such as "MemTotal:  100 kB" and "inactive_file 100".
uint64_t figure_in(const std::string& text, std::string_view key) {
  for (const std::string& line : split(text, '\n')) {
    if (!line.starts_with(key)) continue;
    const std::string_view value = trim(std::string_view(line).substr(key.size()));
    const uint64_t number = to_number<uint64_t>(value.substr(0, value.find(' '))).value_or(0);
    return value.ends_with("kB") ? number << 10 : number;
  }
  return 0;
}

SpareMemory under(uint64_t limit, uint64_t used) { return {limit - std::min(used, limit), limit}; }

std::optional<SpareMemory> spare_in_cgroup(const fs::path& group, bool first_version) {
  const auto number = [&](const char* name) {
    return to_number<uint64_t>(trim(text_if_there(group / name)));
  };
  const auto limit = number(first_version ? "memory.limit_in_bytes" : "memory.max");
  if (!limit) return std::nullopt;
  const uint64_t used =
      number(first_version ? "memory.usage_in_bytes" : "memory.current").value_or(0);
  const std::string figures = text_if_there(group / "memory.stat");
  const std::string prefix = first_version ? "total_" : "";
  const uint64_t cached =
      figure_in(figures, prefix + "inactive_file ") + figure_in(figures, prefix + "active_file ");
  return under(*limit, used - std::min(cached, used));
}

}  // namespace

SpareMemory spare_memory(uint64_t own_limit, const std::function<uint64_t()>& own_use,
                         const fs::path& root) {
  const std::string figures = text_if_there(root / "proc/meminfo");
  const uint64_t of_node = figure_in(figures, "MemTotal:");
  SpareMemory least;
  const auto consider = [&](const SpareMemory& spare) {
    if (spare.available < least.available) least = spare;
  };
  if (of_node != 0) consider({figure_in(figures, "MemAvailable:"), of_node});
  // "0::/path" in cgroup v2, and "4:memory:/path" in v1.
  for (const std::string& line : split(text_if_there(root / "proc/self/cgroup"), '\n')) {
    const std::vector<std::string> fields = split(line, ':');
    if (fields.size() != 3 || (!fields[1].empty() && fields[1] != "memory")) continue;
    fs::path group = root / "sys/fs/cgroup" / fields[1];
    for (const std::string& part : split(fields[2], '/')) {
      group /= part;
      const auto spare = spare_in_cgroup(group, !fields[1].empty());
      if (!spare || spare->total >= of_node) continue;
      consider(*spare);
      if (group.native().find("/job_") != std::string::npos) own_limit = 0;
    }
  }
  if (own_limit != 0) consider(under(own_limit, own_use()));
  return least;
}

uint64_t memory_used_by(const std::vector<pid_t>& processes) {
  uint64_t total = 0;
  for (const pid_t pid : processes)
    total += figure_in(text_if_there(fmt::format("/proc/{}/smaps_rollup", pid)), "Pss:");
  return total;
}

}  // namespace sgang::host
