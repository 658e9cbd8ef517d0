#include "launcher/supervisor/tensorboard.h"

#include <fcntl.h>

#include <csignal>

#include "base/error.h"
#include "base/text.h"
#include "launcher/plan/task.h"
#include "launcher/store/logs.h"

namespace sgang::supervisor {
namespace {

// The one that the command `tensorboard` would run in, or else whichever is on PATH.
std::string python_for_tensorboard(const std::string& path) {
  const auto command = process::find_program("tensorboard", path);
  if (!command) return "python3";
  const std::string first_line = split(read_file(*command, 4096), '\n').front();
  const fs::path interpreter = split(first_line, ' ').front().erase(0, 2);
  if (first_line.starts_with("#!/") && interpreter.filename().native().starts_with("python")) {
    return interpreter;
  }
  return process::find_program("python3", fs::canonical(*command).parent_path())
      .value_or("python3");
}

std::string log_directory(const spec::JobSpec& job, const process::Environment& environment) {
  if (job.tensorboard->logdir.empty()) {
    const std::string& checkpoints = environment.at("SGANG_CHECKPOINT_DIR");
    return job.train ? checkpoints + "/events" : checkpoints;
  }
  return plan::resolve_path(job, job.tensorboard->logdir, environment);
}

}  // namespace

TensorBoard::TensorBoard(const spec::JobSpec& job, Journal& journal,
                         const process::Environment& environment)
    : address_file_(journal.record().tensorboard_file()),
      output_(store::log_path(journal.record(), "tensorboard", journal.ledger().supervisors),
              false) {
  ::unlink(address_file_.c_str());
  try {
    process::Command command{.environment = plan::job_environment(job, environment),
                             .descriptors = output_.descriptors(),
                             .own_group = true,
                             .death_signal = SIGTERM};
    command.environment["SGANG_CHECKPOINT_DIR"] = journal.ledger().checkpoint_dir;
    plan::apply_usable_env(job, command.environment);
    command.arguments = {python_for_tensorboard(command.environment["PATH"]),
                         process::prefix() / "libexec/sgang/tensorboard_server.py",
                         log_directory(job, command.environment), address_file_,
                         job.tensorboard->is_public ? "public" : "private"};
    // Under salloc the supervisor is on a login node.
    if (!get_env("SLURMD_NODENAME")) {
      command.environment = plan::without_plugin(std::move(command.environment));
      command.environment.erase("SLURM_TRES_PER_TASK");
      command.arguments.insert(
          command.arguments.begin(),
          {"srun", "--overlap", "--nodes=1", "--ntasks=1", "--ntasks-per-node=1", "--mpi=none",
           "--export=ALL", "--job-name=tensorboard"});
    }
    const Fd nothing = open_file("/dev/null", O_RDONLY);
    command.descriptors[STDIN_FILENO] = nothing.get();
    pid_ = process::spawn(command);
  } catch (const Error& error) {
    journal.note(fmt::format("there will be no TensorBoard: {}", error.what()));
    journal.record().save(store::Board{.error = error.what()});
  }
  output_.handed_over();
}

TensorBoard::~TensorBoard() {
  if (pid_ == 0) return;
  // srun must be able to pass it on. Python does not handle it, so it ends at once.
  ::kill(pid_, SIGTERM);
  ::unlink(address_file_.c_str());
}

}  // namespace sgang::supervisor
