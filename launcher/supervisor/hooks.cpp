#include "launcher/supervisor/hooks.h"

#include <fcntl.h>

#include <csignal>

#include "base/clock.h"
#include "base/text.h"
#include "launcher/host/buckets.h"
#include "launcher/host/image.h"
#include "launcher/host/stage.h"
#include "launcher/host/volumes.h"
#include "launcher/job/secrets.h"
#include "launcher/plan/task.h"
#include "launcher/store/logs.h"
#include "launcher/supervisor/supervisor.h"

namespace sgang::supervisor {

Hooks::Hooks(const spec::JobSpec& job, Journal& journal, bool echo)
    : job_(job), journal_(journal), echo_(echo) {
  ::fcntl(kept_exports_fd, F_SETFD, FD_CLOEXEC);
}

Hooks::~Hooks() {
  for (const pid_t group : groups_) ::kill(-group, SIGKILL);
  if (scratch_) scratch_->leave(true);
}

process::Environment Hooks::environment() const {
  return plan::with_changes(process::current_environment(), exports_);
}

process::Environment Hooks::hook_environment() {
  if (!scratch_) scratch_.emplace(journal_.record().path().filename(), ::getpid());
  process::Environment variables = plan::job_environment(job_, environment());
  variables["SGANG_TMPDIR"] = scratch_->tmpdir();
  variables["SGANG_RESTART_COUNT"] = std::to_string(journal_.status().restarts);
  if (const std::string& directory = journal_.ledger().checkpoint_dir; !directory.empty()) {
    variables["SGANG_CHECKPOINT_DIR"] =
        host::host_path(job_, job_.roles.front(), directory, variables);
  }
  for (const auto& [name, secret] : job_.secrets) {
    try {
      variables[name] = spec::secret_text(secret, environment());
    } catch (const InputError&) {
      continue;  // `setup` may be what provides it.
    }
  }
  return variables;
}

std::optional<Hooks::Failure> Hooks::set_up(const std::function<bool()>& go_on) {
  // From now on, so that the ranks of this node leave their files for it.
  if (!job_.teardown.empty()) hook_environment();
  if (!job_.has_setup()) return std::nullopt;
  exports_ = read_file(fmt::format("/dev/fd/{}", kept_exports_fd));
  if (!exports_.empty()) return std::nullopt;
  host::Hook hook = host::Hook::setup(job_, hook_environment());
  if (auto failure = run("setup", hook.command(), go_on)) return failure;
  // Never empty, to show that it has run.
  exports_ = hook.exports() + '\0';
  write_fully(kept_exports_fd, exports_);
  return std::nullopt;
}

std::optional<Hooks::Failure> Hooks::tear_down(store::State state, int exit_code,
                                               const std::function<bool()>& go_on) {
  if (job_.teardown.empty()) return std::nullopt;
  const auto deadline = Clock::now() + job_.teardown_timeout;
  try {
    process::Environment variables = hook_environment();
    variables["SGANG_STATE"] = store::name_of(state);
    variables["SGANG_EXIT_CODE"] = std::to_string(exit_code);
    plan::apply_usable_env(job_, variables);
    host::Hook hook("teardown", job_.teardown, variables);
    hook.command().directory = host::hook_directory(job_, variables);
    auto failure =
        run("teardown", hook.command(), [&] { return go_on() && Clock::now() < deadline; });
    if (failure && Clock::now() >= deadline) {
      failure->reason = "teardown was killed after teardown_timeout, " +
                        spec::format_duration(job_.teardown_timeout);
    }
    return failure;
  } catch (const Error& error) {
    return Failure{fmt::format("teardown: {}", error.what()), exit_failure};
  }
}

std::optional<Hooks::Failure> Hooks::stage(const std::string& step,
                                           const std::function<bool()>& go_on) {
  try {
    const Fd nothing = open_file("/dev/null", O_RDONLY);
    process::Environment variables = hook_environment();
    variables[spec::secrets_variable] = get_env(spec::secrets_variable).value_or("");
    return run(step,
               {.arguments = {process::sgang_program(), step, journal_.record().path()},
                .environment = variables,
                .descriptors = {{STDIN_FILENO, nothing.get()}}},
               go_on);
  } catch (const Error& error) {
    return Failure{fmt::format("{}: {}", step, error.what()), exit_failure};
  }
}

std::optional<Hooks::Failure> Hooks::stage_in(const std::function<bool()>& go_on) {
  return host::needs_staging(job_) ? stage("stage-in", go_on) : std::nullopt;
}

std::optional<Hooks::Failure> Hooks::stage_out(const std::function<bool()>& go_on) {
  if (!host::has_buckets(job_)) return host::remove_fetched_images(job_), std::nullopt;
  // First, since Slurm may not leave the time for it.
  if (const auto copies = host::unsent_copies(job_); !copies.empty()) {
    journal_.note("copying back what has changed in " + join(copies, " and "));
  }
  journal_.flush();
  std::optional<Failure> failure = stage("stage-out", go_on);
  if (failure) failure->reason += "\n" + host::where_the_data_is(job_);
  return failure;
}

std::optional<Hooks::Failure> Hooks::run(const std::string& name, process::Command command,
                                         const std::function<bool()>& go_on) {
  store::Output& output = outputs_.emplace_back(
      store::log_path(journal_.record(), name, journal_.ledger().supervisors), echo_);
  command.descriptors.merge(output.descriptors());
  command.own_group = true;
  command.death_signal = SIGKILL;
  const pid_t child = groups_.emplace_back(process::spawn(command));
  output.handed_over();

  journal_.status().reason = "running " + name;
  std::optional<process::Exit> exit;
  std::optional<Clock::time_point> kill_at;
  for (auto next_beat = Clock::now(); !(exit = process::try_wait(child));) {
    if (Clock::now() >= next_beat) {
      next_beat = Clock::now() + job_.restart.beat_interval();
      journal_.publish();
    }
    // Politely first, so that a profile or an installer can release its locks.
    if (!go_on() && !kill_at) {
      ::kill(-child, SIGTERM);
      kill_at = Clock::now() + 3s;
    }
    if (kill_at && Clock::now() > *kill_at) ::kill(-child, SIGKILL);
  }
  journal_.status().reason.clear();
  if (exit->ok() && !kill_at) return std::nullopt;
  Failure failure{name + " " + exit->text(), std::max(exit->status(), exit_failure)};
  for (const std::string& line : output.last_lines()) failure.reason += "\n  " + line;
  return failure;
}

}  // namespace sgang::supervisor
