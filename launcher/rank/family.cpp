#include "launcher/rank/family.h"

#include <algorithm>
#include <csignal>
#include <map>
#include <set>

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"

namespace sgang::rank {
namespace {

struct Process {
  pid_t pid = 0;
  uint64_t caught = 0;  // bit n - 1 for signal n
  bool scaffold = false;
};
using ByParent = std::multimap<pid_t, Process>;

std::string_view field(std::string_view status, std::string_view name) {
  const size_t start = status.find(name);
  if (start == std::string::npos) return {};
  status.remove_prefix(start + name.size());
  return trim(status.substr(0, status.find('\n')));
}

// Apptainer's own. One would pass a signal on to a shell that does not, and the others serve the
// image's files, and would stop.
bool is_scaffold(std::string_view name) {
  const auto names = {"starter",       "starter-suid",   "squashfuse",
                      "squashfuse_ll", "fuse-overlayfs", "fuse2fs"};
  return std::ranges::count(names, name) > 0;
}

ByParent scan() {
  ByParent all;
  for (const std::string& name : list_directory("/proc")) {
    const auto pid = to_number<pid_t>(name);
    if (!pid) continue;
    try {
      const std::string status = read_file(fs::path("/proc") / name / "status");
      const std::string_view mask = field(status, "\nSigCgt:");
      Process process{.pid = *pid, .scaffold = is_scaffold(field(status, "Name:"))};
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
    const bool handles = !process.scaffold && (process.caught >> (signal - 1) & 1) != 0;
    if (handles) ::kill(process.pid, signal);
    handled |= handles;
    return !handles;
  });
  if (handled) return;
  std::set<pid_t> told;
  const auto tell = [&](const Process& process) {
    if (!process.scaffold && told.insert(process.pid).second) ::kill(process.pid, signal);
    return true;
  };
  walk(all, ::getpid(), tell);
  // What a shell started during the first scan would outlive it.
  walk(scan(), ::getpid(), tell);
}

void kill_family() {
  walk(scan(), ::getpid(),
       [](const Process& process) { return ::kill(process.pid, SIGKILL), true; });
}

std::vector<pid_t> descendants_of(pid_t ancestor) {
  std::vector<pid_t> found;
  walk(scan(), ancestor,
       [&](const Process& process) { return found.push_back(process.pid), true; });
  return found;
}

}  // namespace sgang::rank
