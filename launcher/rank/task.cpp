#include "launcher/rank/task.h"

#include <algorithm>

#include "base/host.h"
#include "base/text.h"
#include "comm/protocol/channel.h"
#include "comm/protocol/sockets.h"
#include "comm/protocol/variables.h"
#include "launcher/command/launch_choice.h"
#include "launcher/command/shell_values.h"
#include "launcher/job/job_spec.h"
#include "launcher/plan/plan.h"
#include "launcher/rank/command.h"
#include "launcher/rank/launch/once.h"
#include "launcher/rank/secret_file.h"
#include "launcher/slurm/client.h"

namespace sgang::rank {
namespace {

spec::PortRange ports_in(const std::string& invitation) {
  const std::vector<std::string> parts = split(invitation, ':');
  return spec::PortRange::parse(parts.size() > 2 ? parts[1] : "").value_or(spec::PortRange{});
}

protocol::Start meet(const std::string& invitation, const plan::Place& place,
                     const spec::PortRange& ports) {
  const std::vector<std::string> parts = split(invitation, ':');
  // Slurm's own tasks reach srun at this address, and the rendezvous is on the same host.
  const std::string address = get_env("SLURM_LAUNCH_NODE_IPADDR").value_or("");
  Fd socket = protocol::dial(address, to_number<int>(parts.front()).value_or(0));
  // Held until all have met, so that no two tasks of a node choose the same.
  const Fd port = protocol::listen_anywhere(ports.first, ports.last);
  const protocol::Endpoint endpoint{node_name(), socket ? protocol::address_of(socket.get()) : "",
                                    protocol::port_of(port.get())};
  protocol::Channel channel(std::move(socket));
  channel.send(protocol::Hello{.secret = parts.back(),
                               .task = static_cast<uint64_t>(place.rank),
                               .tasks = static_cast<uint64_t>(place.size),
                               .endpoint = endpoint});
  while (channel.open()) {
    pollfd interest = channel.interest();
    ::poll(&interest, 1, -1);
    for (protocol::Message& message : channel.pump()) {
      if (auto* start = std::get_if<protocol::Start>(&message)) return std::move(*start);
      if (auto* failed = std::get_if<protocol::Failed>(&message)) throw Error("{}", failed->reason);
    }
  }
  throw Error("{} cannot meet the other tasks at {} port {}", endpoint.node, address,
              parts.front());
}

// What srun was asked for, as a job.
spec::JobSpec job_of_step(const plan::Place& place, spec::Framework framework) {
  const std::string name = get_env("SLURM_JOB_NAME").value_or("");
  // With no framework and no count of CPUs, the number of threads stays the program's own choice.
  const auto number = [](const char* variable) {
    return to_number<int>(get_env(variable).value_or(""));
  };
  const int share = std::max(number("SLURM_CPUS_ON_NODE").value_or(1) / place.local_size, 1);
  const int cpus =
      number("SLURM_CPUS_PER_TASK").value_or(framework == spec::Framework::none ? 0 : share);
  return {.name = spec::is_name(name) ? name : "step",
          .roles = {{.min_replicas = place.size, .max_replicas = place.size, .cpus = cpus}}};
}

void require_jobs_shape(const spec::JobSpec& job, const plan::Place& place) {
  try {
    plan::require_fit(job, {place.size, place.nodes, place.local_size,
                            to_number<int>(get_env("SLURM_CPUS_PER_TASK").value_or(""))});
  } catch (const InputError& error) {
    throw InputError("{}, or exempt this step with --sgang-job=none", error.what());
  }
  const auto signs = {"SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE", "CUDA_VISIBLE_DEVICES",
                      "ROCR_VISIBLE_DEVICES"};
  if (plan::replica_at(job, place.rank).role->gpus.count > 0 &&
      std::ranges::none_of(signs, [](const char* name) { return get_env(name).has_value(); })) {
    throw InputError("the job {} needs GPUs, and this step has none; ask Slurm for them", job.name);
  }
}

// Whether the command's launcher must run itself, once on each node.
bool leaves_node_to_launcher(const spec::Launches& launches, const plan::Place& place) {
  if (!spec::always_launches(launches) || spec::launches_once(launches)) return false;
  const spec::Launcher& launcher = launches.largest().launcher;
  const int each = launcher.per_node != 0 ? launcher.per_node : launcher.ranks / place.nodes;
  // Otherwise each task has a launcher of its own, or their numbers disagree.
  if (place.local_size == 1 || (each != 0 && each != place.local_size)) return false;
  if (launcher.nodes == place.size) return false;
  const spec::Difference difference =
      spec::difference_in_every_rank(launches, place.size, place.local_size, {});
  return difference || launcher.restarts > 0 || launcher.nodes > place.nodes ||
         (launcher.nodes == 1 && place.nodes > 1 && each != 0);
}

// The node's first task stands for them all.
void merge_tasks(plan::Place& place, spec::JobSpec& job, const plan::Environment& environment) {
  take_over_node(environment);
  job.per_node = true;
  job.roles.resize(1);
  spec::Role& role = job.roles.front();
  role.bundle = std::exchange(place.local_size, 1);
  place.rank = place.node_rank;
  place.size = place.nodes;
  role.min_replicas = role.max_replicas = place.size * role.bundle;
}

}  // namespace

bool needs_rendezvous(spec::Framework framework, bool has_job) {
  return has_job || (framework != spec::Framework::none && framework != spec::Framework::mpi);
}

spec::Launches launches_in_step(const std::vector<std::string>& command,
                                const std::string& directory, spec::Framework framework) {
  plan::Environment known = process::current_environment();
  std::erase_if(known, [&](const auto& entry) {
    const bool kept = framework == spec::Framework::none &&
                      spec::is_one_of("RANK WORLD_SIZE NODE_RANK MASTER_*", entry.first);
    return spec::describes_place(entry.first) && !kept && !entry.first.starts_with("PET_");
  });
  return spec::find_launches({command}, {std::move(known), true, spec::files_in(directory)});
}

std::optional<process::Command> prepare_task(const Task& task) {
  namespace variables = protocol::variables;
  plan::Environment environment = process::current_environment();
  plan::Place place = plan::place_from_slurm(environment);
  const auto text = get_env(variables::job);
  spec::JobSpec job = text ? slurm::as_current_task(spec::decode_submission(*text).job)
                           : job_of_step(place, task.framework);
  if (task.framework != spec::Framework::none) job.framework = task.framework;
  if (text) require_jobs_shape(job, place);
  const auto invitation = get_env(variables::rendezvous);
  if (invitation) {
    job.ports = ports_in(*invitation);
    const protocol::Start start = meet(*invitation, place, job.ports);
    const int restarts = std::exchange(place, start.place).restarts;
    place.restarts = restarts;
    environment = plan::with_changes(std::move(environment), from_hex(start.exports).value_or(""));
    environment.erase(variables::rendezvous);
  }

  const spec::Launches launches = launches_in_step(task.command, ".", job.framework);
  job.once = !task.fixed && job.framework != spec::Framework::tensorflow && place.peers.size() > 1;
  job.launchers.clear();
  if (spec::always_launches(launches)) {
    const spec::FoundLaunch& launch = launches.largest();
    job.launchers = {launch.launcher.name};
    if (task.fixed && launch.direct && launch.launcher.kind == spec::Launcher::Kind::mpirun) {
      throw InputError("{} would start in every task; leave it out, or put `sgang run` for `srun`",
                       launch.launcher.name);
    }
    const std::string cause = spec::repeated_node_rank(launch.launcher, place.nodes);
    if (!cause.empty() && !environment.contains("SLURM_HET_SIZE")) throw InputError("{}", cause);
  }
  if (!task.fixed && !job.per_node && leaves_node_to_launcher(launches, place)) {
    if (place.local_rank != 0) return std::nullopt;
    merge_tasks(place, job, environment);
  }

  const host::Scratch scratch(text ? job.name : "steps", task.pid);
  if (invitation) write_secret_file(split(*invitation, ':').back(), scratch, environment);
  const bool unasked = !text && job.framework == spec::Framework::none;
  process::Command command = rank_command({.job = std::move(job)}, place, scratch, environment,
                                          StepTask{task.command, task.pid});
  // With no framework, what the batch script has exported is the user's own wiring.
  for (const char* name : {"MASTER_ADDR", "MASTER_PORT", "NODE_RANK"}) {
    if (unasked && environment.contains(name)) command.environment[name] = environment[name];
  }
  return command;
}

}  // namespace sgang::rank
