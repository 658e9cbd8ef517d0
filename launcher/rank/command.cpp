#include "launcher/rank/command.h"

#include <algorithm>

#include "base/clock.h"
#include "comm/protocol/variables.h"
#include "launcher/command/shell_values.h"
#include "launcher/host/hook.h"
#include "launcher/host/variables.h"
#include "launcher/job/secrets.h"
#include "launcher/plan/inheritance.h"
#include "launcher/rank/container/config.h"
#include "launcher/rank/container/image_variables.h"
#include "launcher/rank/launch/context.h"
#include "launcher/secrets/values.h"

namespace sgang::rank {
namespace {

// For what a program's libraries would do with its warning.
void add_signal_variables(const spec::Restart& restart, process::Environment& environment) {
  // torchrun kills its workers this long after a signal has reached it, by default 30 s.
  if (const auto grace = std::chrono::ceil<std::chrono::seconds>(restart.grace); grace > 30s)
    environment.try_emplace("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", std::to_string(grace.count()));
  if (restart.signal != "TERM") environment[protocol::variables::restart_signal] = restart.signal;
  // An MPI library loads UCX, which takes SIGHUP.
  if (restart.signal == "HUP") environment.try_emplace("UCX_DEBUG_SIGNO", "0");
}

fs::path python_package() { return process::prefix() / "share/sgang/python"; }

// So that the Python package needs no installing, and is this release's. A container has its own
// path to it.
void add_python_package(process::Environment& environment) {
  std::string& path = environment["PYTHONPATH"];
  path += (path.empty() ? "" : ":") + python_package().native();
}

void watch_on_host(process::Command& command) {
  watch_for_launchers(command, {process::sgang_program()}, python_package());
}

// Those that sgang has added, and those of the job's `env` that are made from the rank's place.
void note_own_variables(const spec::JobSpec& job, const spec::Role& role,
                        const process::Environment& inherited, process::Environment& environment) {
  std::set<std::string> own;
  for (const auto& [name, value] : environment) {
    if (!inherited.contains(name) && !name.starts_with("SGANG_")) own.insert(name);
  }
  for (const auto& [name, secret] : job.secrets_of(role)) own.erase(name);
  for (const auto& [name, value] : job.env_of(role)) {
    const bool by_place = std::ranges::any_of(
        spec::variables_in(value.value_or("")),
        [&](auto& used) { return spec::describes_place(used) || own.contains(used); });
    // One such as PATH has more in it than the place.
    by_place && !inherited.contains(name) ? void(own.insert(name)) : void(own.erase(name));
  }
  plan::note_place_variables({own.begin(), own.end()}, environment);
}

// Gives `command`, which has the rank's variables, the job's own program and directory.
void choose_program(const spec::Submission& submission, const plan::Replica& replica,
                    const process::Environment& inherited, process::Command& command) {
  const spec::JobSpec& job = submission.job;
  const spec::Role& role = *replica.role;
  process::Environment& environment = command.environment;
  command.directory = environment["PWD"] = host::rank_directory(job, role, environment);
  if (job.takes_steps()) {
    environment[engine::config_variable] =
        engine::encode_config(plan::engine_config(submission, environment));
  }
  if (job.train) {
    command.arguments = {process::engine_program()};
  } else {
    add_signal_variables(job.restart, environment);
    if (host::choose_runtime(job.image_of(role), inherited).kind == host::Runtime::Kind::host)
      add_python_package(environment);
    command.arguments = plan::command_line(job, role, environment, process::sgang_program());
  }
  if (!wrap_in_container(job, replica, inherited, command)) watch_on_host(command);
  // The engine's paths are absolute.
  if (job.train && ::access(command.directory.c_str(), X_OK) != 0)
    command.directory = environment["PWD"] = "/";
  // In the child, so that the agent goes on answering for as long as it takes.
  if (!job.node_setup.empty()) {
    command.arguments.insert(command.arguments.begin(), {process::sgang_program(), "node-setup"});
    environment[node_setup_variable] = job.node_setup;
  }
}

}  // namespace

process::Command rank_command(const spec::Submission& submission, const plan::Place& place,
                              const host::Scratch& scratch, process::Environment inherited,
                              const std::optional<StepTask>& task) {
  const spec::JobSpec& job = submission.job;
  const plan::Replica replica = plan::replica_at(job, place.rank);
  // A step that a rank's program starts has no part in that rank.
  inherited.erase(protocol::variables::agent_socket);
  inherited.erase(protocol::variables::rescue_socket);
  inherited.erase(protocol::variables::joins_late);
  inherited = plan::outside_any_rank(std::move(inherited));
  const process::Environment outside = inherited;
  host::add_directories(job, scratch, inherited);
  // `env` may use the image's, which the host need not have.
  if (!task && !job.image_of(*replica.role).empty()) {
    for (const char* name : search_paths) inherited.try_emplace(name);
  }
  process::Command command{.environment = inherited};
  spec::apply_secrets(job.secrets_of(*replica.role), inherited, command.environment);
  command.environment = plan::task_environment(job, place, std::move(command.environment));
  host::join_fabric(job, place, task ? task->pid : 0, outside, command.environment);
  note_own_variables(job, *replica.role, outside, command.environment);
  if (!job.train)
    store_context(describe_rank(job, place, !task, outside, command.environment),
                  command.environment);
  if (!task) {
    choose_program(submission, replica, inherited, command);
    return command;
  }
  command.arguments = task->command;
  add_python_package(command.environment);
  // The plugin cannot put `sgang node-setup` before a task's command.
  if (!job.node_setup.empty()) host::set_up_node(job.node_setup, command.environment);
  watch_on_host(command);
  return command;
}

}  // namespace sgang::rank
