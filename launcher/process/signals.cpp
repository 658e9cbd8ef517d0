#include "launcher/process/signals.h"

#include <sys/signalfd.h>

#include <csignal>

#include "base/error.h"

namespace sgang::process {

Signals::Signals(std::initializer_list<int> numbers) {
  sigset_t set;
  ::sigemptyset(&set);
  for (const int number : numbers) ::sigaddset(&set, number);
  fd_.reset(::signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK));
  if (!fd_) throw_errno("cannot create a signalfd");
  ::sigaddset(&set, SIGPIPE);
  ::pthread_sigmask(SIG_BLOCK, &set, nullptr);
}

bool Signals::holds(int number) {
  sigset_t blocked;
  ::pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
  return ::sigismember(&blocked, number) == 1;
}

std::vector<Signals::Received> Signals::take() {
  std::vector<Received> received;
  for (signalfd_siginfo info{}; ::read(fd_.get(), &info, sizeof info) > 0;) {
    received.push_back({static_cast<int>(info.ssi_signo), info.ssi_code == SI_KERNEL});
  }
  return received;
}

std::vector<Signals::Received> Signals::wait(int timeout_ms) {
  pollfd readable = interest();
  ::poll(&readable, 1, timeout_ms);
  return take();
}

}  // namespace sgang::process
