#include "launcher/supervisor/hooks.h"

#include <fcntl.h>

#include <algorithm>
#include <csignal>
#include <thread>

#include "base/clock.h"
#include "base/text.h"
#include "launcher/command/slurm_paths.h"
#include "launcher/host/buckets.h"
#include "launcher/host/image.h"
#include "launcher/host/stage.h"
#include "launcher/host/volumes.h"
#include "launcher/job/secrets.h"
#include "launcher/plan/task.h"
#include "launcher/secrets/values.h"
#include "launcher/store/logs.h"

namespace sgang::supervisor {

Hooks::Hooks(const spec::JobSpec& job, store::Record record, uint64_t number, bool echo, Fd exports,
             Inbox& inbox)
    : job_(job),
      record_(std::move(record)),
      number_(number),
      echo_(echo),
      kept_exports_(std::move(exports)),
      inbox_(inbox),
      exports_(read_file(fmt::format("/dev/fd/{}", kept_exports_.get()))) {}

void Hooks::reset(int restarts) {
  restarts_ = restarts;
  interrupted_ = false;
}

void Hooks::keep_scratch() {
  if (!job_.teardown.empty() && !scratch_) scratch_.emplace(record_.path().filename(), ::getpid());
}

Hooks::~Hooks() {
  for (const pid_t group : groups_) ::kill(-group, SIGKILL);
  if (scratch_) scratch_->leave(true);
}

process::Environment Hooks::environment() const {
  return plan::with_changes(process::current_environment(), exports_);
}

spec::SlurmOptions Hooks::srun_options() const {
  spec::SlurmOptions options = job_.srun;
  const auto has_path = [](const auto& option) { return spec::may_name_path(option.name); };
  if (std::ranges::none_of(options, has_path)) return options;
  process::Environment variables = plan::job_environment(job_, environment());
  variables["SGANG_RESTART_COUNT"] = std::to_string(restarts_);
  if (!checkpoints_.empty()) variables["SGANG_CHECKPOINT_DIR"] = checkpoints_;
  plan::apply_usable_env(job_, variables);
  for (auto& [name, value] : options) {
    if (!value || !spec::may_name_path(name)) continue;
    try {
      value = spec::srun_path(name, *value, job_.directory, variables);
    } catch (const InputError& error) {
      throw InputError("srun.{}: {}", name, error.what());
    }
  }
  return options;
}

process::Environment Hooks::hook_environment() {
  if (!scratch_) scratch_.emplace(record_.path().filename(), ::getpid());
  process::Environment variables = plan::job_environment(job_, environment());
  variables["SGANG_TMPDIR"] = scratch_->tmpdir();
  variables["SGANG_RESTART_COUNT"] = std::to_string(restarts_);
  if (!checkpoints_.empty()) {
    variables["SGANG_CHECKPOINT_DIR"] =
        host::host_path(job_, job_.roles.front(), checkpoints_, variables);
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

std::optional<HookFailure> Hooks::set_up() {
  keep_scratch();
  if (!job_.has_setup() || !exports_.empty()) return std::nullopt;
  host::Hook hook = host::Hook::setup(job_, hook_environment());
  if (auto failure = run("setup", hook.command())) return failure;
  // Never empty, to show that it has run.
  exports_ = hook.exports() + '\0';
  write_fully(kept_exports_.get(), exports_);
  return std::nullopt;
}

std::optional<HookFailure> Hooks::tear_down(store::State state, int exit_code) {
  if (job_.teardown.empty()) return std::nullopt;
  const auto deadline = Clock::now() + job_.teardown_timeout;
  try {
    process::Environment variables = hook_environment();
    variables["SGANG_STATE"] = store::name_of(state);
    variables["SGANG_EXIT_CODE"] = std::to_string(exit_code);
    plan::apply_usable_env(job_, variables);
    host::Hook hook("teardown", job_.teardown, variables);
    hook.command().directory = host::hook_directory(job_, variables);
    auto failure = run("teardown", hook.command(), deadline);
    if (failure && Clock::now() >= deadline) {
      failure->reason = "teardown was killed after teardown_timeout, " +
                        spec::format_duration(job_.teardown_timeout);
    }
    return failure;
  } catch (const Error& error) {
    return HookFailure{fmt::format("teardown: {}", error.what()), exit_failure};
  }
}

std::optional<HookFailure> Hooks::stage(const std::string& step) {
  try {
    const Fd nothing = open_file("/dev/null", O_RDONLY);
    process::Environment variables = hook_environment();
    variables[spec::secrets_variable] = get_env(spec::secrets_variable).value_or("");
    return run(step, {.arguments = {process::sgang_program(), step, record_.path()},
                      .environment = variables,
                      .descriptors = {{STDIN_FILENO, nothing.get()}}});
  } catch (const Error& error) {
    return HookFailure{fmt::format("{}: {}", step, error.what()), exit_failure};
  }
}

std::optional<HookFailure> Hooks::stage_in() {
  return host::needs_staging(job_) ? stage("stage-in") : std::nullopt;
}

std::optional<HookFailure> Hooks::stage_out() {
  if (!host::has_buckets(job_)) return host::remove_fetched_images(job_), std::nullopt;
  // First, since Slurm may not leave the time for it.
  if (const auto copies = host::unsent_copies(job_); !copies.empty()) {
    note("copying back what has changed in " + join(copies, " and "));
  }
  std::optional<HookFailure> failure = stage("stage-out");
  if (failure) failure->reason += "\n" + host::where_the_data_is(job_);
  return failure;
}

std::optional<HookFailure> Hooks::run(const std::string& name, process::Command command,
                                      Clock::time_point deadline) {
  store::Output& output = outputs_.emplace_back(store::log_path(record_, name, number_), echo_);
  command.descriptors.merge(output.descriptors());
  command.own_group = true;
  command.death_signal = SIGKILL;
  const pid_t child = groups_.emplace_back(process::spawn(command));
  output.handed_over();

  inbox_.post(event::HookNews{.running = name});
  std::optional<process::Exit> exit;
  std::optional<Clock::time_point> kill_at;
  while (!(exit = process::try_wait(child))) {
    // Politely first, so that a profile or an installer can release its locks.
    if (!kill_at && (interrupted_.exchange(false) || Clock::now() >= deadline)) {
      ::kill(-child, SIGTERM);
      kill_at = Clock::now() + 3s;
    }
    if (kill_at && Clock::now() > *kill_at) ::kill(-child, SIGKILL);
    std::this_thread::sleep_for(10ms);
  }
  inbox_.post(event::HookNews{.running = ""});
  if (exit->ok() && !kill_at) return std::nullopt;
  HookFailure failure{name + " " + exit->text(), std::max(exit->status(), exit_failure)};
  for (const std::string& line : output.last_lines()) failure.reason += "\n  " + line;
  return failure;
}

}  // namespace sgang::supervisor
