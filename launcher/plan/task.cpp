#include "launcher/plan/task.h"

#include <algorithm>

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "comm/protocol/variables.h"
#include "launcher/command/exit_status.h"
#include "launcher/command/launch_search.h"
#include "launcher/command/shell_words.h"
#include "launcher/job/result_settings.h"
#include "launcher/job/secrets.h"
#include "launcher/plan/frameworks.h"
#include "launcher/plan/gpus.h"

namespace sgang::plan {
namespace {

// Each value sees the ones above it in the file.
void apply_variable(const std::string& name, const std::optional<std::string>& value,
                    Environment& environment) {
  if (value) {
    std::string expanded = spec::expand(*value, environment);
    environment[name] = std::move(expanded);
  } else {
    environment.erase(name);
  }
}

// A launcher's arguments are known only once bash has expanded them.
std::string with_unwrapping(const std::string& script, const std::string& sgang) {
  std::string result;
  size_t copied = 0;
  const std::vector<spec::ScriptLauncher> found = spec::find_launchers(script);
  if (found.empty()) return script;
  // As in `if [ $RANK = 0 ]; then torchrun ...`, where the other ranks do not come.
  const spec::Launches launches = spec::find_launches({.script = script}, {});
  const bool by_rank =
      launches.tests_rank && std::ranges::any_of(launches.all, &spec::FoundLaunch::conditional);
  const std::string start = spec::quote_for_bash(sgang) + (by_rank ? " intercept " : " unwrap ");
  for (const auto& [offset, launcher] : found) {
    result.append(script, copied, offset - copied).append(start);
    copied = offset;
  }
  return result.append(script, copied);
}

}  // namespace

std::string Replica::name() const { return fmt::format("{}-{}", role->name, index); }

Replica replica_at(const spec::JobSpec& job, int rank) {
  int index = rank;
  for (const spec::Role& role : job.roles) {
    if (index < role.tasks()) return {&role, index};
    index -= role.tasks();
  }
  throw InputError("the job {} has no rank {}", job.name, rank);
}

int cpus_of(const spec::JobSpec& job, const spec::Role& role, const Place& place,
            const Environment& environment) {
  if (!job.whole_nodes) return role.cpus;
  // A replacement is alone in its step.
  const int replicas = std::max(place.local_size * role.bundle, role.per_node);
  const int cpus = to_number<int>(spec::value_of(environment, "SLURM_CPUS_ON_NODE")).value_or(1);
  return std::max(cpus / replicas, 1);
}

Environment job_environment(const spec::JobSpec& job, Environment inherited) {
  inherited["SGANG_JOB_NAME"] = job.name;
  if (!job.snapshot.empty()) inherited["SGANG_CODE"] = job.snapshot;
  inherited.erase(spec::secrets_variable);
  // Slurm's own is gone once the task has moved to another job.
  if (job.array_index) inherited["SLURM_ARRAY_TASK_ID"] = std::to_string(*job.array_index);
  return inherited;
}

void apply_usable_env(const spec::JobSpec& job, Environment& environment) {
  for (const auto& [name, value] : job.env) {
    try {
      apply_variable(name, value, environment);
    } catch (const InputError&) {
      continue;
    }
  }
}

Environment task_environment(const spec::JobSpec& job, const Place& place, Environment inherited) {
  const Replica replica = replica_at(job, place.rank);
  const int bundle = replica.role->bundle;
  inherited = job_environment(job, std::move(inherited));
  const auto set = [&](const char* name, auto value) {
    inherited[name] = fmt::format("{}", value);
  };
  set(protocol::variables::role, replica.role->name);
  set(protocol::variables::role_index, replica.index);
  set("SGANG_RANK", place.rank * bundle);
  set("SGANG_WORLD_SIZE", place.size * bundle);
  set("SGANG_LOCAL_RANK", place.local_rank);
  set("SGANG_LOCAL_SIZE", place.local_size * bundle);
  set("SGANG_NODE_RANK", place.node_rank);
  set("SGANG_NODES", place.nodes);
  set("SGANG_RESTART_COUNT", place.restarts);
  inherited.erase(engine::collectives_variable);
  if (job.collectives != engine::Collectives::automatic)
    set(engine::collectives_variable, job.collectives);
  if (!place.address.empty()) set("SGANG_NODE_ADDR", place.address);
  if (place.master.port != 0) {
    set("SGANG_MASTER_ADDR", place.master.address);
    set("SGANG_MASTER_PORT", place.master.port);
  }
  // Some profiles export it, and bash then keeps the submitting host's.
  if (const std::string node = spec::value_of(inherited, "SLURMD_NODENAME");
      !node.empty() && inherited.contains("HOSTNAME")) {
    set("HOSTNAME", node);
  }
  // Otherwise each rank's libraries start a thread for every core of the node.
  const int cpus = cpus_of(job, *replica.role, place, inherited);
  if (cpus > 0) inherited.try_emplace("OMP_NUM_THREADS", std::to_string(cpus));
  // srun's components each set this in one environment, and a task may get another's.
  if (job.heterogeneous() || job.whole_nodes) set("SLURM_CPUS_PER_TASK", cpus * bundle);
  add_framework_variables(job, place, inherited);
  // The job's own variables may use this one, so it cannot use them.
  if (!job.checkpoint.dir.empty()) {
    set("SGANG_CHECKPOINT_DIR", resolve_path(job, job.checkpoint.dir, inherited));
  }
  std::set<std::string> applied;
  Environment lists = gpu_lists(inherited);
  for (const auto& [name, value] : job.env_of(*replica.role)) {
    apply_variable(name, value, inherited);
    if (changed_gpu_list(lists, inherited) == name) {
      update_gpu_variables(job, place, name, applied, inherited);
      lists = gpu_lists(inherited);
    }
    applied.insert(name);
  }
  return inherited;
}

std::string resolve_path(const spec::JobSpec& job, const std::string& path,
                         const Environment& environment) {
  return fs::path(job.directory) / spec::expand(path, environment);
}

std::vector<std::string> command_line(const spec::JobSpec& job, const spec::Role& role,
                                      const Environment& environment, const std::string& sgang) {
  const spec::Command& command = job.command_of(role);
  const bool in_image = !job.image_of(role).empty();
  if (!command.script.empty()) {
    std::string script = with_unwrapping(command.script, sgang);
    // Slurm's SIGTERM would end it, and the program would break its pipe while saving.
    if (script.find("tee") != std::string::npos) {
      script.insert(0, R"(tee() (trap '' TERM; exec tee "$@"); )");
    }
    return spec::checked_shell_call({"bash", "-c", "--", script}, in_image);
  }
  std::vector<std::string> arguments;
  arguments.reserve(command.arguments.size());
  for (const std::string& argument : command.arguments) {
    arguments.push_back(spec::expand(argument, environment));
  }
  for (const std::string& argument : job.args_of(role)) {
    arguments.push_back(spec::expand(argument, environment));
  }
  return spec::checked_shell_call(std::move(arguments), in_image);
}

engine::Config engine_config(const spec::Submission& submission, const Environment& environment) {
  const spec::JobSpec& job = submission.job;
  if (!job.takes_steps()) throw InputError("the job {} has no train section", job.name);
  const auto role = std::ranges::find(
      job.roles, spec::value_of(environment, protocol::variables::role), &spec::Role::name);
  const bool is_rank = role != job.roles.end();
  engine::Config config{
      .train = job.train.value_or(engine::TrainConfig{}),
      .checkpoint = job.checkpoint,
      .settings = spec::result_settings(job),
      .accept_changes = submission.resume,
      .owner = submission.id,
      .threads =
          job.whole_nodes
              ? to_number<int>(spec::value_of(environment, "SLURM_CPUS_PER_TASK")).value_or(1)
              : (is_rank ? *role : job.roles.front()).cpus,
      .gpu = is_rank && role->gpus.count > 0,
      .needs_rdma = job.fabric == spec::Fabric::infiniband || job.fabric == spec::Fabric::roce};
  if (job.stepping) {
    config.train.reproducible = job.stepping->reproducible;
    config.train.shards = job.stepping->shards;
  }
  for (std::string* path : spec::paths_in(config.train)) {
    *path = resolve_path(job, *path, environment);
  }
  config.checkpoint.dir = spec::value_of(environment, "SGANG_CHECKPOINT_DIR");
  return config;
}

std::string changes_between(const Environment& before, const Environment& after) {
  std::string changes;
  for (const auto& [name, value] : after) {
    if (const auto old = before.find(name); old == before.end() || old->second != value) {
      changes += name + "=" + value + '\0';
    }
  }
  for (const auto& [name, value] : before) {
    if (!after.contains(name)) changes += name + '\0';
  }
  return changes;
}

Environment with_changes(Environment environment, std::string_view changes) {
  for (const std::string& change : split(changes, '\0')) {
    if (const size_t equals = change.find('='); equals != std::string::npos) {
      environment[change.substr(0, equals)] = change.substr(equals + 1);
    } else {
      environment.erase(change);
    }
  }
  return environment;
}

}  // namespace sgang::plan
