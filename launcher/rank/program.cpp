#include "launcher/rank/program.h"

#include <sys/wait.h>

#include <algorithm>
#include <csignal>

#include "base/error.h"
#include "base/text.h"
#include "comm/fabric/machine.h"
#include "comm/protocol/variables.h"
#include "launcher/rank/process_tree.h"
#include "launcher/rank/secret_file.h"
#include "launcher/rank/setup_programs.h"
#include "launcher/store/log_spool.h"
#include "launcher/store/logs.h"

namespace sgang::rank {
namespace {

constexpr Duration time_to_terminate = spec::Restart::time_to_terminate;

// NCCL, UCX and MPI all name the call of libibverbs that failed, and few say why it may have.
void add_memlock_advice(std::vector<std::string>& last_lines) {
  const auto mentions = [&](std::string_view words) {
    return std::ranges::any_of(
        last_lines, [&](const std::string& line) { return line.find(words) != std::string::npos; });
  };
  const std::string advice = fabric::memlock_advice();
  if (!advice.empty() && !mentions(advice) && (mentions("ibv_reg_mr") || mentions("ibv_create_")))
    last_lines.push_back("sgang: " + advice);
}

}  // namespace

Program::Program(const protocol::Start& start, const spec::Submission& submission,
                 const host::Scratch& scratch, const std::string& secret, rescue::Service* rescue,
                 Clock::time_point now)
    : member_(start.member),
      in_place_(submission.job.train.has_value()),
      silence_(submission.job.restart.silence),
      grace_(submission.job.restart.grace),
      warning_signal_(spec::warning_signals().at(submission.job.restart.signal)),
      rescue_(rescue),
      log_(store::log_path(store::Record(start.record),
                           plan::replica_at(submission.job, start.place.rank).name(),
                           start.member)),
      output_(log_, start.echo),
      socket_(scratch.tmpdir().parent_path(), start.member,
              submission.job.allows_recovery_in_place()) {
  namespace variables = protocol::variables;
  // Any other program does without, and is restarted when it fails.
  if (!socket_.listening() && submission.job.takes_steps())
    throw Error("cannot create the socket {}", socket_.path().native());
  process::Environment inherited =
      plan::with_changes(process::current_environment(), from_hex(start.exports).value_or(""));
  if (!submission.job.train) secret_path_ = write_secret_file(secret, scratch, inherited);
  const plan::Place place = plan::complete_place(start.place, process::current_environment());
  process::Command command = command_after_setup(submission, place, scratch, inherited);
  if (socket_.listening()) command.environment[variables::agent_socket] = socket_.path();
  if (rescue_ != nullptr) command.environment[variables::rescue_socket] = rescue_->socket_path();
  command.environment[variables::member] = std::to_string(start.member);
  command.environment[variables::saved_step] = std::to_string(start.saved_step);
  if (submission.job.train) {
    command.environment[variables::pmix_generation] = std::to_string(start.pmix_generation);
  } else if (!start.place.on_node_known) {
    command.environment[variables::joins_late] = "1";
  }
  // Under --pty the program has the terminal itself, and no log.
  const bool terminal =
      spec::find_option(submission.job.srun, "pty") != nullptr && ::isatty(STDOUT_FILENO) != 0;
  if (!terminal) command.descriptors = output_.descriptors();
  command.death_signal = SIGKILL;
  // Only the terminal's own group may read it.
  command.own_group = !terminal && !submission.keeps_group;

  pid_ =
      rescue_ != nullptr ? rescue_->start(command, start.place.restarts) : process::spawn(command);
  // A Slurm that tracks tasks by their process group would kill only the agent.
  if (command.own_group) group_.emplace(pid_);
  output_.handed_over();
  lookout_.emplace(command.environment, now);
  gpu_meter_.emplace(command.environment["CUDA_VISIBLE_DEVICES"]);
}

Program::~Program() {
  if (!exit_) kill_descendants();
  if (!secret_path_.empty()) ::unlink(secret_path_.c_str());
}

std::optional<std::string> Program::take_failure(Clock::time_point now) {
  if (auto reason = socket_.answer()) return reason;
  auto reason = lookout_->check(now);
  if (reason) kill_at_ = now;
  return reason;
}

void Program::declare(protocol::Recovery recovery) {
  in_place_ = recovery == protocol::Recovery::in_place;
  heard_.reset();
}

std::vector<pollfd> Program::interests() const {
  std::vector<pollfd> fds = socket_.interests();
  if (warning_) std::ranges::copy(warning_->interests(), std::back_inserter(fds));
  return fds;
}

void Program::stop(int signal) {
  warn(signal);
  // The supervisor takes it for a program that restarts, and it may be about to declare otherwise.
  socket_.send_stop();
}

void Program::warn(int signal) {
  if (in_place_) {
    // The supervisor's Stop makes it save. This is for any handler of the script's own.
    if (!std::exchange(told_to_stop_, true)) signal_handlers(SIGTERM);
  } else if (!warning_ && !held_warning_ && !held_end_) {
    const bool keeps = rescue_ != nullptr && rescue_->is_keeping();
    if (rescue_ != nullptr) rescue_->order(rescue::Service::Order::stop);
    keeps ? void(held_warning_ = signal) : void(warning_.emplace(signal));
    if (rescue_ != nullptr) rescue_->save_stopped();
  }
}

void Program::follow_hand_over(Clock::time_point now) {
  if (!held_warning_ && !held_end_) return;
  // The script's own handler is left some of the time.
  if (!held_until_) held_until_ = now + (held_end_ ? grace_ : grace_ * 3 / 4);
  if (rescue_->is_keeping() && now < *held_until_) return;
  if (std::exchange(held_end_, false)) {
    kill_at_ = rescue_->is_parked() ? now : now + time_to_terminate;
    if (*kill_at_ > now) warning_.emplace(SIGTERM);
  } else {
    warning_.emplace(*held_warning_);
    rescue_->order(rescue::Service::Order::go);
  }
  held_warning_.reset();
}

void Program::log(const std::string& line) const {
  store::spool_lines(log_, store::stamp_line(line));
}

bool Program::pass_on(int signal) const {
  // It will save and exit, which must not be taken for the end of its work.
  if (signal == warning_signal_) return false;
  if (signal_handlers(signal)) return true;
  if (signal == SIGUSR1) {
    // That asks for a save. A rank that takes steps has nothing to save until it handles it.
    if (in_place_) return true;
    const ProcessTree tree;
    for (const int other : {warning_signal_, SIGTERM}) {
      if (!find_recipients(tree, ::getpid(), other).handlers.empty()) return false;
    }
    log_line(
        "sgang: the program handles neither SIGUSR1 nor a warning, so it cannot save; it goes on");
    return true;
  }
  if (in_place_ && (signal == SIGUSR2 || signal == SIGHUP)) return false;
  signal_everyone(signal);
  return true;
}

void Program::signal_group(int signal) const {
  if (group_) ::kill(-pid_, signal);
}

void Program::terminate(Clock::time_point now) {
  if (kill_at_ || held_end_) return;
  if (rescue_ != nullptr && !in_place_ && rescue_->is_keeping()) {
    rescue_->order(rescue::Service::Order::halt);
    held_end_ = true;
    held_until_.reset();
    return;
  }
  kill_at_ = in_place_ ? now : now + time_to_terminate;
  if (!in_place_) warning_.emplace(SIGTERM);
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
  follow_hand_over(now);
  if (warning_) warning_->follow();
  // A standby is a child too.
  const bool descendants_left = reap(now) && !(exit_ && descendants_of(::getpid()).empty());
  if (warning_ && warning_->holds(pid_)) stopped_.reset();
  // A program beats from a thread of its own, so one that is only slow is not taken for frozen.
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
  // A script may hide the status of a launcher that was refused.
  if (exit_->ok() && socket_.fails_rank()) exit_->code = exit_bad_input;
  const bool starved =
      !exit_->ok() && !frozen_ && memory_kills_.explain(exit_->status() == 128 + SIGKILL);
  std::vector<std::string> lines = output_.last_lines();
  if (!exit_->ok()) add_memlock_advice(lines);
  return protocol::Exited{member_, exit_->code, exit_->signal, frozen_, std::move(lines), starved};
}

}  // namespace sgang::rank
