#include "launcher/plan/frameworks.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/json.h"
#include "base/text.h"
#include "comm/protocol/sockets.h"
#include "launcher/job/word_list.h"
#include "launcher/plan/gpus.h"
#include "launcher/plan/task.h"

namespace sgang::plan {
namespace {

class Variables {
 public:
  Variables(const spec::JobSpec& job, const Place& place, const std::string& gpu_list,
            Environment& environment)
      : job_(job),
        place_(place),
        replica_(replica_at(job, place.rank)),
        environment_(environment),
        gpus_(assign_gpus(place, replica_.role->gpus.count * replica_.role->bundle, gpu_list,
                          environment)) {
    if (gpu_list.empty() && !gpus_.devices.empty() && binds_gpus_itself(job, *replica_.role))
      show_only(gpus_, environment);
  }

  void add() {
    const spec::Framework framework = job_.framework;
    const bool is_torch = framework == spec::Framework::pytorch ||
                          framework == spec::Framework::deepspeed ||
                          framework == spec::Framework::lightning;
    if (job_.once) return master_variables();
    if (needs_mpi(framework) && !job_.per_node && !job_.train) open_mpi();
    if (place_.master.port == 0) return;
    if (job_.per_node) return for_a_launcher();
    if (is_torch) pytorch();
    if (framework == spec::Framework::deepspeed) deepspeed();
    if (framework == spec::Framework::horovod) horovod();
    if (framework == spec::Framework::tensorflow) tensorflow();
    if (framework == spec::Framework::jax) jax();
  }

 private:
  void set(const char* name, auto value) { environment_[name] = fmt::format("{}", value); }
  std::string master() const {
    return protocol::with_port(place_.master.address, place_.master.port);
  }

  void master_variables() {
    if (place_.master.port == 0) return;
    set("MASTER_ADDR", place_.master.address);
    set("MASTER_PORT", place_.master.port);
    set("NODE_RANK", place_.node_rank);
  }

  // torchrun takes each of its options from a PET_ variable when it is not given.
  void for_a_launcher() {
    master_variables();
    set("PET_NNODES", place_.nodes);
    set("PET_NODE_RANK", place_.node_rank);
    set("PET_NPROC_PER_NODE", replica_.role->bundle);
    set("PET_MASTER_ADDR", place_.master.address);
    set("PET_MASTER_PORT", place_.master.port);
    set("PET_RDZV_ENDPOINT", master());
  }

  void pytorch() {
    master_variables();
    set("RANK", place_.rank);
    set("WORLD_SIZE", place_.size);
    set("LOCAL_RANK", gpus_.local_rank);
    set("LOCAL_WORLD_SIZE", place_.local_size);
    set("GROUP_RANK", place_.node_rank);
    set("GROUP_WORLD_SIZE", place_.nodes);
    // Lightning reads Slurm's variables itself, and Slurm sets this only if it was asked that way.
    if (place_.even) set("SLURM_NTASKS_PER_NODE", place_.local_size);
    if (gpus_.devices.empty()) return;
    set("SLURM_LOCALID", gpus_.local_rank);
    // It counts its ranks as nodes times the devices that it sees.
    if (job_.framework == spec::Framework::lightning && gpus_.sharers < place_.local_size &&
        place_.size % gpus_.sharers == 0) {
      set("SLURM_NTASKS_PER_NODE", gpus_.sharers);
      set("SLURM_NNODES", place_.size / gpus_.sharers);
      set("SLURM_NODEID", place_.rank / gpus_.sharers);
    }
  }

  void deepspeed() {
    set("LOCAL_SIZE", place_.local_size);
    set("CROSS_RANK", place_.node_rank);
    set("CROSS_SIZE", place_.nodes);
  }

  void horovod() {
    set("HOROVOD_RANK", place_.rank);
    set("HOROVOD_SIZE", place_.size);
    set("HOROVOD_LOCAL_RANK", gpus_.local_rank);
    set("HOROVOD_LOCAL_SIZE", place_.local_size);
    set("HOROVOD_CROSS_RANK", place_.cross_rank);
    set("HOROVOD_CROSS_SIZE", place_.cross_size);
    // Without PMIx, Open MPI 5 would let each rank train alone. This fails its start, with an error
    // that asks for PMIx. The job cannot be refused: sgang.torch and other MPIs do without.
    if (place_.size > 1 && !environment_.contains("PMIX_RANK"))
      set("PMIX_MCA_gds", "needs_a_Slurm_with_PMIx");
  }

  // For scripts. MPI itself asks PMI.
  void open_mpi() {
    set("OMPI_COMM_WORLD_RANK", place_.rank);
    set("OMPI_COMM_WORLD_SIZE", place_.size);
    set("OMPI_COMM_WORLD_LOCAL_RANK", gpus_.local_rank);
    set("OMPI_COMM_WORLD_LOCAL_SIZE", place_.local_size);
  }

  void tensorflow() {
    // It takes the memory of every GPU that it sees.
    if (!gpus_.devices.empty()) show_only(gpus_, environment_);
    environment_.erase("TF_CONFIG");
    // A rank that joins a running job is not told its peers.
    if (place_.size == 1 || place_.peers.empty()) return;
    Json cluster = Json::object();
    for (int rank = 0; rank < place_.size; ++rank) {
      // The evaluator only reads checkpoints, and the others must not wait for it.
      const std::string& role = replica_at(job_, rank).role->name;
      const protocol::Endpoint& peer = place_.peers.at(rank);
      if (role != "evaluator")
        cluster[role].push_back(protocol::with_port(peer.address, peer.port));
    }
    set("TF_CONFIG",
        dump_json({{"cluster", cluster},
                   {"task", {{"type", replica_.role->name}, {"index", replica_.index}}},
                   {"environment", "cloud"}}));
  }

  // It takes its rank and the number of ranks from Slurm's variables.
  void jax() {
    set("JAX_COORDINATOR_ADDRESS", master());
    if (!gpus_.devices.empty()) set("JAX_LOCAL_DEVICE_IDS", environment_["SGANG_GPUS"]);
  }

  const spec::JobSpec& job_;
  const Place& place_;
  Replica replica_;
  Environment& environment_;
  OwnGpus gpus_;
};

}  // namespace

void add_framework_variables(const spec::JobSpec& job, const Place& place,
                             Environment& environment) {
  Variables(job, place, "", environment).add();
}

void update_gpu_variables(const spec::JobSpec& job, const Place& place, const std::string& list,
                          const std::set<std::string>& kept, Environment& environment) {
  Environment updated = gpu_lists(environment);
  if (environment.contains(gpu_slot_variable))
    updated[gpu_slot_variable] = environment[gpu_slot_variable];
  Variables variables(job, place, list, updated);
  // TensorFlow would narrow the list again.
  if (job.framework != spec::Framework::tensorflow) variables.add();
  for (const char* name : {"SGANG_GPUS", "JAX_LOCAL_DEVICE_IDS"}) {
    if (!kept.contains(name) && !updated.contains(name)) environment.erase(name);
  }
  for (const auto& [name, value] : updated) {
    const bool indexes =
        name == list || spec::is_one_of(
                            "SGANG_GPUS JAX_LOCAL_DEVICE_IDS LOCAL_RANK HOROVOD_LOCAL_RANK "
                            "OMPI_COMM_WORLD_LOCAL_RANK SLURM_*",
                            name);
    if (indexes && !kept.contains(name)) environment[name] = value;
  }
}

void add_launchers_variables(spec::Framework framework, const Place& place, int gpus,
                             const std::string& list, Environment& environment) {
  const spec::JobSpec job{
      .roles = {{.min_replicas = place.size, .max_replicas = place.size, .gpus = {gpus}}},
      .framework = framework};
  Variables(job, place, list, environment).add();
}

}  // namespace sgang::plan
