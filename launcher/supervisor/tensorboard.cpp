#include "launcher/supervisor/tensorboard.h"

#include <fcntl.h>

#include <csignal>

#include "base/error.h"
#include "base/text.h"
#include "launcher/plan/inheritance.h"
#include "launcher/plan/task.h"
#include "launcher/store/logs.h"

namespace sgang::supervisor {

TensorBoard::TensorBoard(const spec::JobSpec& job, store::Record record,
                         const store::Ledger& ledger, const process::Environment& environment,
                         Inbox& inbox)
    : record_(std::move(record)),
      inbox_(inbox),
      address_file_(record_.tensorboard_file()),
      output_(store::log_path(record_, "tensorboard", ledger.supervisors), false) {
  ::unlink(address_file_.c_str());
  try {
    process::Command command{.environment = plan::job_environment(job, environment),
                             .descriptors = output_.descriptors(),
                             .own_group = true,
                             .death_signal = SIGTERM};
    command.environment["SGANG_CHECKPOINT_DIR"] = ledger.checkpoint_dir;
    plan::apply_usable_env(job, command.environment);
    command.arguments = {process::sgang_program(), "tensorboard", record_.path()};
    // Under salloc the supervisor is on a login node.
    if (!get_env("SLURMD_NODENAME")) {
      command.environment = plan::for_own_step(job, std::move(command.environment));
      command.arguments.insert(
          command.arguments.begin(),
          {"srun", "--overlap", "--nodes=1", "--ntasks=1", "--ntasks-per-node=1", "--mpi=none",
           "--export=ALL", "--job-name=tensorboard"});
    }
    const Fd nothing = open_file("/dev/null", O_RDONLY);
    command.descriptors[STDIN_FILENO] = nothing.get();
    pid_ = process::spawn(command);
  } catch (const Error& error) {
    report("there will be no TensorBoard: ", error.what());
  }
  output_.handed_over();
}

void TensorBoard::check() {
  const auto exit = pid_ != 0 ? process::try_wait(pid_) : std::nullopt;
  if (!exit) return;
  pid_ = 0;
  std::string error = record_.board().value_or(store::Board{}).error;
  if (error.empty()) {
    error =
        fmt::format("it {}; see `sgang logs {} --rank tensorboard`", exit->text(), record_.name());
  }
  report("there is no TensorBoard: ", error);
}

void TensorBoard::report(const std::string& note, const std::string& error) {
  inbox_.post(event::HookNews{.note = note + error});
  try {
    record_.save(store::Board{.error = error});
  } catch (const Error&) {
    ::unlink(address_file_.c_str());
  }
}

TensorBoard::~TensorBoard() {
  if (pid_ == 0) return;
  // srun must be able to pass it on. Python does not handle it, so it ends at once.
  ::kill(pid_, SIGTERM);
  ::unlink(address_file_.c_str());
}

}  // namespace sgang::supervisor
