#include "launcher/rank/program.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <climits>
#include <csignal>

#include "base/error.h"
#include "base/text.h"
#include "comm/protocol/variables.h"
#include "launcher/host/variables.h"
#include "launcher/job/secrets.h"
#include "launcher/rank/container/config.h"
#include "launcher/rank/container/image_variables.h"
#include "launcher/rank/process_tree.h"
#include "launcher/rank/secret_file.h"
#include "launcher/rank/unwrap.h"
#include "launcher/store/logs.h"

namespace sgang::rank {
namespace {

constexpr int channel_fd = 3;
constexpr Duration time_to_terminate = 3s;

// For what a program's libraries would do with its warning.
void add_signal_variables(const spec::Restart& restart, process::Environment& environment) {
  // torchrun kills its workers this long after a signal has reached it, by default 30 s.
  if (const auto grace = std::chrono::ceil<std::chrono::seconds>(restart.grace); grace > 30s)
    environment.try_emplace("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", std::to_string(grace.count()));
  if (restart.signal != "TERM") environment[protocol::variables::restart_signal] = restart.signal;
  // An MPI library loads UCX, which takes SIGHUP.
  if (restart.signal == "HUP") environment.try_emplace("UCX_DEBUG_SIGNO", "0");
}

}  // namespace

process::Command rank_command(const spec::Submission& submission, const plan::Place& place,
                              const host::Scratch& scratch, std::string_view exports) {
  const spec::JobSpec& job = submission.job;
  process::Command command{.environment =
                               plan::with_changes(process::current_environment(), exports)};
  host::add_directories(job, scratch, command.environment);
  const plan::Replica replica = plan::replica_at(job, place.rank);
  // `env` may use the image's, which the host need not have.
  if (!job.image_of(*replica.role).empty()) {
    for (const char* name : search_paths) command.environment.try_emplace(name);
  }
  const process::Environment inherited = command.environment;
  spec::apply_secrets(job.secrets_of(*replica.role), inherited, command.environment);
  command.environment = plan::task_environment(job, place, std::move(command.environment));
  // This thread is bound, for the program to inherit that.
  host::join_fabric(job, place, 0, command.environment);
  command.directory = host::rank_directory(job, *replica.role, command.environment);
  command.environment["PWD"] = command.directory;
  if (job.takes_steps()) {
    command.environment[engine::config_variable] =
        engine::encode_config(plan::engine_config(submission, command.environment));
  } else {
    add_signal_variables(job.restart, command.environment);
  }
  if (job.stepping) {
    // So that the Python package needs no installing, and is this release's.
    std::string& path = command.environment["PYTHONPATH"];
    path += (path.empty() ? "" : ":") + (process::prefix() / "share/sgang/python").native();
  }
  if (job.train) {
    command.arguments = {process::engine_program()};
  } else {
    command.arguments =
        plan::command_line(job, *replica.role, command.environment, process::sgang_program());
  }
  if (!wrap_in_container(job, replica, inherited, command) && !job.train && !job.per_node)
    unwrap(command);
  // In the child, so that the agent goes on answering for as long as it takes.
  if (!job.node_setup.empty()) {
    command.arguments.insert(command.arguments.begin(), {process::sgang_program(), "node-setup"});
    command.environment[node_setup_variable] = job.node_setup;
  }
  return command;
}

Program::Program(const protocol::Start& start, const spec::Submission& submission,
                 const host::Scratch& scratch, const std::string& secret)
    : member_(start.member),
      engine_(submission.job.takes_steps()),
      silence_(submission.job.restart.silence),
      warning_signal_(spec::warning_signals().at(submission.job.restart.signal)),
      output_(
          store::log_path(store::Record(start.record),
                          plan::replica_at(submission.job, start.place.rank).name(), start.member),
          start.echo) {
  plan::Place place = start.place;
  // The engine's ranks come and go, and do not wait to be placed.
  if (engine_) {
    place = plan::place_from_slurm(process::current_environment());
    place.rank = start.place.rank;
    place.size = start.place.size;
    place.restarts = start.place.restarts;
    place.address = start.place.address;
  }
  process::Command command =
      rank_command(submission, place, scratch, from_hex(start.exports).value_or(""));
  // Under --pty the program has the terminal itself, and no log.
  const bool terminal =
      spec::find_option(submission.job.srun, "pty") != nullptr && ::isatty(STDOUT_FILENO) != 0;
  if (!terminal) command.descriptors = output_.descriptors();
  command.death_signal = SIGKILL;
  // Only the terminal's own group may read it.
  command.own_group = !terminal && !submission.keeps_group;

  Fd theirs;
  if (engine_) {
    std::array<int, 2> ends{};
    if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
      throw_errno("cannot create a socket pair");
    }
    channel_ = protocol::Channel(Fd(ends[0]));
    theirs.reset(ends[1]);
    command.descriptors[channel_fd] = theirs.get();
    namespace variables = protocol::variables;
    command.environment[variables::agent_fd] = std::to_string(channel_fd);
    command.environment[variables::member] = std::to_string(start.member);
    command.environment[variables::pmix_generation] = std::to_string(start.pmix_generation);
    command.environment[variables::saved_step] = std::to_string(start.saved_step);
  } else {
    // By name, since a wrapper may close descriptors. Without one a failure is only restarted.
    failure_path_ = scratch.tmpdir().parent_path() / ("failure-" + random_hex(4));
    if (::mkfifo(failure_path_.c_str(), 0600) == 0)
      failure_pipe_.reset(::open(failure_path_.c_str(), O_RDWR | O_NONBLOCK | O_CLOEXEC));
    if (failure_pipe_) command.environment[protocol::variables::failure_pipe] = failure_path_;
    secret_path_ = write_secret_file(secret, scratch, command.environment);
  }
  pid_ = process::spawn(command);
  // A Slurm that tracks tasks by their process group would kill only the agent.
  if (command.own_group) group_.emplace(pid_);
  output_.handed_over();
  gpu_meter_.emplace(command.environment["CUDA_VISIBLE_DEVICES"]);
}

Program::~Program() {
  if (!exit_) kill_descendants();
  if (!failure_path_.empty()) ::unlink(failure_path_.c_str());
  if (!secret_path_.empty()) ::unlink(secret_path_.c_str());
}

std::optional<std::string> Program::take_failure() {
  if (!failure_pipe_) return std::nullopt;
  std::array<char, PIPE_BUF + 1> text{};
  if (::read(failure_pipe_.get(), text.data(), PIPE_BUF) <= 0) return std::nullopt;
  failure_pipe_.reset();
  return text.data();
}

void Program::conclude() {
  engine_ = false;
  heard_.reset();
}

std::vector<pollfd> Program::interests() const {
  std::vector<pollfd> fds = warning_ ? warning_->interests() : std::vector<pollfd>{};
  fds.push_back(channel_.interest());
  fds.push_back({failure_pipe_.get(), POLLIN, 0});
  return fds;
}

void Program::warn(int signal) {
  if (engine_) {
    // The supervisor's Stop makes it save. This is for any handler of the script's own.
    if (!std::exchange(told_to_stop_, true)) signal_handlers(SIGTERM);
  } else if (!warning_) {
    warning_.emplace(signal);
  }
}

bool Program::pass_on(int signal) const {
  // It will save and exit, which must not be taken for the end of its work.
  if (signal == warning_signal_) return false;
  if (signal_handlers(signal)) return true;
  if (signal == SIGUSR1) {
    // That asks for a save. A rank that takes steps has nothing to save until it handles it.
    if (engine_) return true;
    const ProcessTree tree;
    for (const int other : {warning_signal_, SIGTERM}) {
      if (!find_recipients(tree, ::getpid(), other).handlers.empty()) return false;
    }
    log_line(
        "sgang: the program handles neither SIGUSR1 nor a warning, so it cannot save; it goes on");
    return true;
  }
  if (engine_ && (signal == SIGUSR2 || signal == SIGHUP)) return false;
  signal_everyone(signal);
  return true;
}

void Program::signal_group(int signal) const {
  if (group_) ::kill(-pid_, signal);
}

void Program::terminate(Clock::time_point now) {
  if (kill_at_) return;
  kill_at_ = engine_ ? now : now + time_to_terminate;
  if (!engine_) warning_.emplace(SIGTERM);
}

bool Program::reap(Clock::time_point now) {
  for (;;) {
    int status = 0;
    const pid_t child = ::waitpid(-1, &status, WNOHANG | WUNTRACED | WCONTINUED);
    if (child <= 0) return child == 0;
    if (child != pid_) continue;
    exited_at_ = now;
    stopped_ = WIFSTOPPED(status) ? std::optional(now) : std::nullopt;
    if (WIFEXITED(status) || WIFSIGNALED(status)) exit_ = process::Exit::from_wait(status);
  }
}

std::optional<protocol::Exited> Program::check(Clock::time_point now) {
  if (warning_) warning_->follow();
  const bool descendants_left = reap(now);
  if (warning_ && warning_->holds(pid_)) stopped_.reset();
  // The engine beats from a thread of its own, so a rank that is only slow is not taken for frozen.
  const auto too_long = [&](const auto& since) { return since && now - *since > silence_; };
  if (!exit_ && (too_long(stopped_) || too_long(heard_))) frozen_ = true;
  // Where Slurm signals every process, a wrapper dies of that, perhaps before the agent has heard.
  const bool terminated = exit_ && exit_->signal == SIGTERM;
  const bool may_be_saving =
      warning_ || (terminated && (told_to_stop_ || now - exited_at_ < time_to_terminate));
  if (descendants_left && (frozen_ || (kill_at_ && now >= kill_at_) || (exit_ && !may_be_saving)))
    kill_descendants();
  if (!exit_ && frozen_) {
    // A process that is stuck in the kernel may take any time to die, and the others are waiting.
    exit_ = process::Exit{.signal = SIGKILL};
  }
  if (!exit_ || (descendants_left && may_be_saving && !frozen_)) return std::nullopt;
  const bool starved =
      !exit_->ok() && !frozen_ && memory_kills_.explain(exit_->status() == 128 + SIGKILL);
  return protocol::Exited{member_, exit_->code,          exit_->signal,
                          frozen_, output_.last_lines(), starved};
}

}  // namespace sgang::rank
