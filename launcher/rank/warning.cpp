#include "launcher/rank/warning.h"

#include <sys/syscall.h>

#include <algorithm>
#include <csignal>

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"

// Headers from before Linux 5.3 lack it. Every architecture has the same number.
#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434
#endif

namespace sgang::rank {
namespace {

enum class Fate : uint8_t { running, succeeded, failed_or_reaped };

Fate fate_of(pid_t pid) {
  try {
    const std::string stat = read_file(fmt::format("/proc/{}/stat", pid));
    // After the name come the state, and much later the status that wait() will give.
    const std::vector<std::string> fields = split(trim(stat.substr(stat.rfind(')') + 1)), ' ');
    constexpr size_t status = 49;
    if (fields.size() <= status) return Fate::failed_or_reaped;
    if (fields[0] != "Z") return Fate::running;
    return fields[status] == "0" ? Fate::succeeded : Fate::failed_or_reaped;
  } catch (const Error&) {
    return Fate::failed_or_reaped;
  }
}

}  // namespace

Warning::Warning(int signal) : signal_(signal) {
  const ProcessTree tree;
  recipients_ = find_recipients(tree, ::getpid(), signal);
  if (recipients_.handlers.empty() && signal != SIGTERM) {
    signal_ = SIGTERM;
    recipients_ = find_recipients(tree, ::getpid(), SIGTERM);
  }
  if (recipients_.handlers.empty()) {
    recipients_ = {};
    signal_everyone(signal);
  }
  // Before Linux 5.3 these fail, and an exit is noticed a moment later.
  for (const auto& [launcher, worker] : recipients_.workers)
    worker_exits_[worker].reset(static_cast<int>(::syscall(SYS_pidfd_open, worker, 0)));
  for (const ProcessInfo& handler : recipients_.handlers) ::kill(handler.pid, signal_);
  for (const pid_t blocker : recipients_.blockers) ::kill(blocker, signal_);
}

std::vector<pollfd> Warning::interests() const {
  std::vector<pollfd> fds;
  fds.reserve(worker_exits_.size());
  for (const auto& [worker, exit] : worker_exits_) fds.push_back({exit.get(), POLLIN, 0});
  return fds;
}

void Warning::follow() {
  hold_launchers();
  warn_orphans();
  std::erase_if(recipients_.handlers,
                [](const ProcessInfo& handler) { return fate_of(handler.pid) != Fate::running; });
  if (recipients_.handlers.empty() && recipients_.background.empty()) end_bystanders();
}

// A launcher that sees one worker fail ends the others, which may still be saving, and then starts
// them all again. It cannot be stopped sooner, since it serves the workers' store.
void Warning::hold_launchers() {
  std::erase_if(recipients_.workers, [this](const auto& entry) {
    const auto [launcher, worker] = entry;
    const Fate fate = fate_of(worker);
    if (fate == Fate::running) return false;
    if (fate == Fate::failed_or_reaped && held_.insert(launcher).second) ::kill(launcher, SIGSTOP);
    worker_exits_.erase(worker);
    return true;
  });
  std::erase_if(held_, [this](pid_t launcher) {
    if (recipients_.workers.contains(launcher)) return false;
    ::kill(launcher, SIGTERM);
    ::kill(launcher, SIGCONT);
    return true;
  });
}

// Their shell has ended, and may not have passed the signal on.
void Warning::warn_orphans() {
  std::erase_if(recipients_.background, [this](const auto& entry) {
    const auto& [shell, handler] = entry;
    if (fate_of(handler.pid) != Fate::running) return true;
    if (fate_of(shell) == Fate::running) return false;
    ::kill(handler.pid, signal_);
    recipients_.handlers.push_back(handler);
    return true;
  });
}

// Or the rank would keep its node for the whole grace time.
void Warning::end_bystanders() {
  if (recipients_.bystanders.empty()) return;
  const std::vector<pid_t> bystanders = std::exchange(recipients_.bystanders, {});
  for (const pid_t pid : descendants_of(::getpid())) {
    if (std::ranges::count(bystanders, pid) > 0) ::kill(pid, SIGTERM);
  }
}

}  // namespace sgang::rank
