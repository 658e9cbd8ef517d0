#include "launcher/process/exit.h"

#include <fmt/core.h>
#include <sys/wait.h>

#include <csignal>
#include <map>

namespace sgang::process {

Exit Exit::from_wait(int status) {
  return WIFSIGNALED(status) ? Exit{.signal = WTERMSIG(status)} : Exit{.code = WEXITSTATUS(status)};
}

std::string Exit::text() const {
  if (signal == 0) return fmt::format("exited with status {}", code);
  const std::map<int, const char*> names{{SIGKILL, "SIGKILL"}, {SIGTERM, "SIGTERM"},
                                         {SIGSEGV, "SIGSEGV"}, {SIGABRT, "SIGABRT"},
                                         {SIGBUS, "SIGBUS"},   {SIGILL, "SIGILL"}};
  const auto name = names.find(signal);
  return name != names.end() ? fmt::format("was killed by {}", name->second)
                             : fmt::format("was killed by signal {}", signal);
}

}  // namespace sgang::process
