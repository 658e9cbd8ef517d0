#include <csignal>

#include "base/outage.h"
#include "base/text.h"
#include "comm/protocol/sockets.h"
#include "comm/protocol/variables.h"
#include "launcher/process/process.h"
#include "launcher/process/signals.h"
#include "launcher/queue/record_access.h"
#include "launcher/queue/state/move.h"
#include "launcher/slurm/client.h"
#include "launcher/supervisor/supervisor.h"

namespace sgang::supervisor {
namespace {

// More deaths than this, each soon after the last, and the next would be no different.
constexpr int most_quick_deaths = 5;
constexpr Duration quick = 5s;

// False for a batch job that is not the record's, as when sbatch has timed out and been run again.
bool await_own_turn(const store::Record& record) {
  queue::RecordAccess access(record);
  const auto id = slurm::current_job();
  if (!id || outlast_outage([&] { return queue::is_own_batch_job(access, *id); })) return true;
  log_line(
      fmt::format("sgang: {} has gone on in another Slurm job, so this one ends", record.name()));
  return false;
}

}  // namespace

int keep(const store::Record& record) {
  process::Signals signals{SIGCHLD, SIGTERM, SIGINT, SIGHUP, SIGUSR1};
  if (!await_own_turn(record)) return exit_failure;
  const Fd lock = outlast_outage([&] { return record.hold_lock(); });
  const spec::PortRange ports = outlast_outage([&] { return record.submission(); }).job.ports;
  const Fd listener = protocol::listen_anywhere(ports.first, ports.last);
  const Fd exports = process::memory_file("");
  const std::array<Fd, 2> snapshot{process::memory_file(""), process::memory_file("")};
  process::Command command{.arguments = {process::sgang_program(), "supervise", record.path()},
                           .descriptors = {{listener_fd, listener.get()},
                                           {kept_exports_fd, exports.get()},
                                           {snapshot_fds[0], snapshot[0].get()},
                                           {snapshot_fds[1], snapshot[1].get()}},
                           .death_signal = SIGHUP};
  command.environment[protocol::variables::secret] = random_hex(16);

  for (int quick_deaths = 0;;) {
    const auto started = Clock::now();
    const pid_t child = process::spawn(command);
    std::optional<process::Exit> exit;
    while (!(exit = process::try_wait(child))) {
      for (const auto& [number, from_terminal] : signals.wait()) {
        if (number == SIGCHLD) continue;
        command.environment[signal_variable] = std::to_string(number);
        if (!from_terminal || number == SIGHUP) ::kill(child, number);
      }
    }
    quick_deaths = Clock::now() - started < quick ? quick_deaths + 1 : 0;
    if (exit->signal == 0 || quick_deaths > most_quick_deaths) return exit->status();
  }
}

}  // namespace sgang::supervisor
