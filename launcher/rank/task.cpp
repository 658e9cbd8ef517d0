#include "launcher/rank/task.h"

#include <algorithm>

#include "base/text.h"
#include "comm/protocol/channel.h"
#include "comm/protocol/sockets.h"
#include "comm/protocol/variables.h"
#include "launcher/command/launchers.h"
#include "launcher/job/job_spec.h"
#include "launcher/plan/plan.h"
#include "launcher/rank/command.h"
#include "launcher/rank/secret_file.h"
#include "launcher/slurm/client.h"

namespace sgang::rank {
namespace {

protocol::Start meet(const std::string& invitation, const plan::Place& place) {
  const std::vector<std::string> parts = split(invitation, ':');
  // Slurm's own tasks reach srun at this address, and the rendezvous is on the same host.
  const std::string address = get_env("SLURM_LAUNCH_NODE_IPADDR").value_or("");
  Fd socket = protocol::dial(address, to_number<int>(parts.front()).value_or(0));
  // Held until all have met, so that no two tasks of a node choose the same.
  const Fd port = protocol::listen_anywhere();
  const protocol::Endpoint endpoint{host::node_name(),
                                    socket ? protocol::address_of(socket.get()) : "",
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
  const int cpus = to_number<int>(get_env("SLURM_CPUS_PER_TASK").value_or(""))
                       .value_or(framework == spec::Framework::none ? 0 : 1);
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

// One task on each node, and a launcher that has more to start there, is how most scripts are
// written. It is left to work.
void leave_to_launcher(const spec::Launcher& launcher, const plan::Place& place, bool fixed,
                       spec::JobSpec& job, std::vector<std::string>& command) {
  const int each = std::max({launcher.per_node, launcher.ranks / place.size, 1});
  const bool wanted = fixed || each > 1 || launcher.per_gpu || !launcher.unsupported.empty();
  if (job.per_node || !wanted || !launcher.runs_per_node() || place.size != place.nodes) return;
  job.per_node = true;
  for (spec::Role& role : job.roles) {
    role.bundle = each;
    role.max_replicas *= each;
    role.cpus = launcher.per_gpu ? 0 : std::max(role.cpus / each, 1);
  }
  if (launcher.name != "accelerate launch") return;
  // It reads no variable. The user's own options come later, and win.
  command.insert(command.begin() + 2, {fmt::format("--num_machines={}", place.nodes),
                                       fmt::format("--machine_rank={}", place.node_rank),
                                       "--main_process_ip=" + place.master.address,
                                       fmt::format("--main_process_port={}", place.master.port)});
}

}  // namespace

bool needs_rendezvous(spec::Framework framework, bool has_job) {
  return has_job || (framework != spec::Framework::none && framework != spec::Framework::mpi);
}

process::Command prepare_task(const Task& task) {
  namespace variables = protocol::variables;
  std::vector<std::string> command = task.command;
  plan::Environment environment = process::current_environment();
  plan::Place place = plan::place_from_slurm(environment);
  const auto launcher = spec::find_launcher(task.command);
  const auto text = get_env(variables::job);
  spec::JobSpec job = text ? slurm::as_current_task(spec::decode_submission(*text).job)
                           : job_of_step(place, task.framework);
  if (task.framework != spec::Framework::none) job.framework = task.framework;
  if (job.framework == spec::Framework::none && launcher) job.framework = launcher->framework;
  if (text) require_jobs_shape(job, place);
  const auto invitation = get_env(variables::rendezvous);
  if (invitation) {
    const protocol::Start start = meet(*invitation, place);
    const int restarts = std::exchange(place, start.place).restarts;
    place.restarts = restarts;
    environment = plan::with_changes(std::move(environment), from_hex(start.exports).value_or(""));
    environment.erase(variables::rendezvous);
  }

  if (launcher) leave_to_launcher(*launcher, place, task.fixed, job, command);
  if (launcher && task.fixed && !job.per_node) {
    throw InputError("{} would start in every task; leave it out, or put `sgang run` for `srun`",
                     launcher->name);
  }

  if (launcher && !text && !job.per_node && launcher->per_node != 0 &&
      launcher->per_node < place.local_size) {
    throw InputError("{} asks for {} on a node, and srun has started {}; make them agree",
                     launcher->name, counted(launcher->per_node, "rank"), place.local_size);
  }

  const host::Scratch scratch(text ? job.name : "steps", task.pid);
  if (invitation) write_secret_file(split(*invitation, ':').back(), scratch, environment);
  return rank_command({.job = std::move(job)}, place, scratch, std::move(environment),
                      StepTask{std::move(command), task.pid});
}

}  // namespace sgang::rank
