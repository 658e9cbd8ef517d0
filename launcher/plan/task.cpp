#include "launcher/plan/task.h"

#include <algorithm>

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "comm/protocol/variables.h"

namespace sgang::plan {
namespace {

std::string value_of(const Environment& environment, const std::string& name) {
  const auto it = environment.find(name);
  return it == environment.end() ? "" : it->second;
}

// Each value sees the ones above it in the file.
void apply_env(const spec::JobSpec& job, Environment& environment) {
  for (const auto& [name, value] : job.env) {
    if (value) {
      environment[name] = spec::expand(*value, environment);
    } else {
      environment.erase(name);
    }
  }
}

}  // namespace

std::string Replica::name() const { return fmt::format("{}-{}", role->name, index); }

Replica replica_at(const spec::JobSpec& job, int rank) {
  int index = rank;
  for (const spec::Role& role : job.roles) {
    if (index < role.max_replicas) return {&role, index};
    index -= role.max_replicas;
  }
  throw InputError("the job {} has no rank {}", job.name, rank);
}

std::vector<int> expand_counts(std::string_view compressed) {
  constexpr size_t most_nodes = 1'000'000;
  std::vector<int> counts;
  for (const std::string& part : split(compressed, ',')) {
    const size_t open = part.find("(x");
    const auto count = to_number<int>(part.substr(0, open));
    const auto times = open == std::string::npos
                           ? 1
                           : to_number<size_t>(part.substr(open + 2, part.size() - open - 3));
    if (!count || !times || *times > most_nodes - counts.size()) return {};
    counts.insert(counts.end(), *times, *count);
  }
  return counts;
}

Place Place::from_slurm(const Environment& environment) {
  const auto number = [&](const char* name, int otherwise) {
    return to_number<int>(value_of(environment, name)).value_or(otherwise);
  };
  Place place{.rank = number("SLURM_PROCID", 0),
              .size = number("SLURM_STEP_NUM_TASKS", 1),
              .local_rank = number("SLURM_LOCALID", 0),
              .node_rank = number("SLURM_NODEID", 0),
              .nodes = number("SLURM_STEP_NUM_NODES", 1),
              .restarts = number("SLURM_RESTART_COUNT", 0)};
  const auto counts = expand_counts(value_of(environment, "SLURM_STEP_TASKS_PER_NODE"));
  if (std::cmp_less(place.node_rank, counts.size())) place.local_size = counts[place.node_rank];
  return place;
}

Environment task_environment(const spec::JobSpec& job, const Place& place, Environment inherited) {
  const Replica replica = replica_at(job, place.rank);
  const auto set = [&](const char* name, auto value) {
    inherited[name] = fmt::format("{}", value);
  };
  set("SGANG_JOB_NAME", job.name);
  set(protocol::variables::role, replica.role->name);
  set(protocol::variables::role_index, replica.index);
  set("SGANG_RANK", place.rank);
  set("SGANG_WORLD_SIZE", place.size);
  set("SGANG_LOCAL_RANK", place.local_rank);
  set("SGANG_LOCAL_SIZE", place.local_size);
  set("SGANG_NODE_RANK", place.node_rank);
  set("SGANG_NODES", place.nodes);
  set("SGANG_RESTART_COUNT", place.restarts);
  // Otherwise each rank's libraries start a thread for every core of the node.
  inherited.try_emplace("OMP_NUM_THREADS", std::to_string(replica.role->cpus));
  // The job's own variables may use this one, so it cannot use them.
  set("SGANG_CHECKPOINT_DIR", resolve_path(job, job.checkpoint.dir, inherited));
  apply_env(job, inherited);
  return inherited;
}

std::string resolve_path(const spec::JobSpec& job, const std::string& path,
                         const Environment& environment) {
  return fs::path(job.directory) / spec::expand(path, environment);
}

std::vector<std::string> command_line(const spec::JobSpec& job, const spec::Role& role,
                                      const Environment& environment) {
  const spec::Command& command = role.command.empty() ? job.command : role.command;
  if (!command.script.empty()) return {"bash", "-c", "--", command.script};
  std::vector<std::string> arguments;
  arguments.reserve(command.arguments.size());
  for (const std::string& argument : command.arguments) {
    arguments.push_back(spec::expand(argument, environment));
  }
  return arguments;
}

engine::Config engine_config(const spec::Submission& submission, const Environment& environment) {
  const spec::JobSpec& job = submission.job;
  if (!job.train) throw InputError("the job {} has no train section", job.name);
  if (job.roles.front().gpus.count > 0) {
    throw InputError("the engine trains on CPUs only, and the job {} asks for GPUs", job.name);
  }
  engine::Config config{.train = *job.train,
                        .checkpoint = job.checkpoint,
                        .settings = spec::result_settings(job),
                        .accept_changes = submission.resume,
                        .owner = submission.id,
                        .threads = job.roles.front().cpus};
  config.train.data = resolve_path(job, job.train->data, environment);
  config.checkpoint.dir = value_of(environment, "SGANG_CHECKPOINT_DIR");
  return config;
}

Environment outside_any_job(Environment environment) {
  if (!environment.contains("SLURM_JOB_ID")) return environment;
  const std::vector<std::string> settings{"SLURM_CONF", "SLURM_CONF_SERVER",
                                          "SLURM_JWT",  "SLURM_TIME_FORMAT",
                                          "SGANG_HOME", "SGANG_SANDBOX"};
  std::erase_if(environment, [&](const auto& entry) {
    const std::string& name = entry.first;
    const auto prefixes = {"SLURM", "_SLURM", "SRUN_CPUS_PER_TASK", "PMIX_", "PMI_", "SGANG_"};
    return std::ranges::any_of(prefixes, [&](const char* p) { return name.starts_with(p); }) &&
           std::ranges::count(settings, name) == 0;
  });
  return environment;
}

}  // namespace sgang::plan
