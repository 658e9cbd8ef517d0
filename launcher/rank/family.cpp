#include "launcher/rank/family.h"

#include <csignal>
#include <map>

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"

namespace sgang::rank {
namespace {

struct Process {
  pid_t pid = 0;
  uint64_t caught = 0;  // bit n - 1 for signal n
};
using ByParent = std::multimap<pid_t, Process>;

std::string_view field(std::string_view status, std::string_view name) {
  const size_t start = status.find(name);
  if (start == std::string::npos) return {};
  status.remove_prefix(start + name.size());
  return trim(status.substr(0, status.find('\n')));
}

ByParent scan() {
  ByParent all;
  for (const std::string& name : list_directory("/proc")) {
    const auto pid = to_number<pid_t>(name);
    if (!pid) continue;
    try {
      const std::string status = read_file(fs::path("/proc") / name / "status");
      const std::string_view mask = field(status, "\nSigCgt:");
      Process process{*pid};
      std::from_chars(mask.begin(), mask.end(), process.caught, 16);
      all.emplace(to_number<pid_t>(field(status, "\nPPid:")).value_or(0), process);
    } catch (const Error&) {
      continue;  // It has just ended.
    }
  }
  return all;
}

// Calls `visit` on each child of `parent`, and on theirs wherever it returns true.
template <typename Visit>
void walk(const ByParent& all, pid_t parent, const Visit& visit) {
  for (auto [it, end] = all.equal_range(parent); it != end; ++it) {
    if (visit(it->second)) walk(all, it->second.pid, visit);
  }
}

}  // namespace

void warn_family(int signal) {
  const ByParent all = scan();
  bool handled = false;
  walk(all, ::getpid(), [&](const Process& process) {
    const bool handles = (process.caught >> (signal - 1) & 1) != 0;
    if (handles) ::kill(process.pid, signal);
    handled |= handles;
    return !handles;
  });
  if (handled) return;
  walk(all, ::getpid(), [&](const Process& process) { return ::kill(process.pid, signal), true; });
}

void kill_family() {
  walk(scan(), ::getpid(),
       [](const Process& process) { return ::kill(process.pid, SIGKILL), true; });
}

}  // namespace sgang::rank
