#include "launcher/rank/process_tree.h"

#include <unistd.h>

#include <atomic>
#include <csignal>

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"

namespace sgang::rank {
namespace {

std::atomic<pid_t> aside = 0;

std::string_view field(std::string_view status, std::string_view name) {
  const size_t start = status.find(name);
  if (start == std::string::npos) return {};
  status.remove_prefix(start + name.size());
  return trim(status.substr(0, status.find('\n')));
}

uint64_t signal_mask(std::string_view status, std::string_view name) {
  const std::string_view digits = field(status, name);
  uint64_t mask = 0;
  std::from_chars(digits.begin(), digits.end(), mask, 16);
  return mask;
}

}  // namespace

std::optional<ProcessInfo> look_up(pid_t pid) {
  try {
    const std::string status = read_file(fmt::format("/proc/{}/status", pid));
    return ProcessInfo{.pid = pid,
                       .parent = to_number<pid_t>(field(status, "\nPPid:")).value_or(0),
                       .name = std::string(field(status, "Name:")),
                       .caught = signal_mask(status, "\nSigCgt:"),
                       .blocked = signal_mask(status, "\nSigBlk:"),
                       .ignored = signal_mask(status, "\nSigIgn:")};
  } catch (const Error&) {
    return std::nullopt;
  }
}

std::string text_of(const ProcessInfo& process, const char* name) {
  const fs::path path = fmt::format("/proc/{}/{}", process.pid, name);
  try {
    std::error_code gone;
    return fs::is_regular_file(path, gone) ? read_file(path, size_t{1} << 20) : "";
  } catch (const Error&) {
    return "";
  }
}

bool is_descendant(pid_t pid) {
  for (auto process = look_up(pid); process; process = look_up(process->parent)) {
    if (process->parent == ::getpid()) return true;
  }
  return false;
}

void set_aside(pid_t pid) { aside = pid; }

ProcessTree::ProcessTree() {
  for (const std::string& name : list_directory("/proc")) {
    const auto pid = to_number<pid_t>(name);
    if (const auto process = pid && *pid != aside ? look_up(*pid) : std::nullopt) {
      by_parent_.emplace(process->parent, *process);
    }
  }
}

std::vector<ProcessInfo> ProcessTree::children_of(pid_t parent) const {
  std::vector<ProcessInfo> children;
  for (auto [it, end] = by_parent_.equal_range(parent); it != end; ++it)
    children.push_back(it->second);
  return children;
}

std::vector<ProcessInfo> ProcessTree::below(pid_t ancestor) const {
  std::vector<ProcessInfo> found = children_of(ancestor);
  for (size_t next = 0; next < found.size(); ++next) {
    const std::vector<ProcessInfo> children = children_of(found[next].pid);
    found.insert(found.end(), children.begin(), children.end());
  }
  return found;
}

std::vector<pid_t> descendants_of(pid_t ancestor) {
  std::vector<pid_t> found;
  for (const ProcessInfo& process : ProcessTree().below(ancestor)) found.push_back(process.pid);
  return found;
}

void kill_descendants() {
  for (const pid_t pid : descendants_of(::getpid())) ::kill(pid, SIGKILL);
}

}  // namespace sgang::rank
