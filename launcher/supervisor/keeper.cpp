#include <csignal>

#include "base/outage.h"
#include "base/text.h"
#include "comm/protocol/variables.h"
#include "launcher/process/process.h"
#include "launcher/process/signals.h"
#include "launcher/supervisor/server.h"
#include "launcher/supervisor/supervisor.h"

namespace sgang::supervisor {
namespace {

// More deaths than this, each soon after the last, and the next would be no different.
constexpr int most_quick_deaths = 5;
constexpr Duration quick = 5s;

}  // namespace

int keep(const store::Record& record) {
  process::Signals signals{SIGCHLD, SIGTERM, SIGINT, SIGHUP, SIGUSR1};
  const Fd lock = outlast_outage([&] { return record.hold_lock(); });
  const Fd listener = protocol::listen_anywhere();
  const Fd exports = process::memory_file("");
  process::Command command{
      .arguments = {process::sgang_program(), "supervise", record.path()},
      .descriptors = {{listener_fd, listener.get()}, {kept_exports_fd, exports.get()}},
      .death_signal = SIGHUP};
  command.environment[protocol::variables::secret] = random_hex(16);

  bool told_to_stop = false;
  for (int quick_deaths = 0;;) {
    const auto started = Clock::now();
    const pid_t child = process::spawn(command);
    std::optional<process::Exit> exit;
    while (!(exit = process::try_wait(child))) {
      for (const auto& [number, from_terminal] : signals.wait()) {
        if (number == SIGCHLD) continue;
        told_to_stop = true;
        if (!from_terminal || number == SIGHUP) ::kill(child, number);
      }
    }
    quick_deaths = Clock::now() - started < quick ? quick_deaths + 1 : 0;
    if (exit->signal == 0 || told_to_stop || quick_deaths > most_quick_deaths) {
      return exit->status();
    }
    if (command.arguments.back() != "--take-over") command.arguments.emplace_back("--take-over");
  }
}

}  // namespace sgang::supervisor
