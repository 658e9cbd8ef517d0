#include "launcher/plan/frameworks.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/json.h"
#include "base/text.h"
#include "comm/protocol/sockets.h"
#include "launcher/command/launchers.h"
#include "launcher/plan/task.h"

namespace sgang::plan {
namespace {

class Variables {
 public:
  Variables(const spec::JobSpec& job, const Place& place, Environment& environment)
      : job_(job),
        place_(place),
        replica_(replica_at(job, place.rank)),
        environment_(environment) {}

  void add() {
    assign_gpus();
    const spec::Framework framework = job_.framework;
    const bool is_mpi = framework == spec::Framework::mpi ||
                        framework == spec::Framework::horovod || replaces_mpirun();
    const bool is_torch = framework == spec::Framework::pytorch ||
                          framework == spec::Framework::deepspeed ||
                          framework == spec::Framework::lightning;
    // DeepSpeed insists that the local rank is LOCAL_RANK.
    if (is_mpi && !job_.per_node && !job_.train) {
      open_mpi(is_torch ? device_rank_ : place_.local_rank);
    }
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

  // A task sees either all of its node's GPUs or only its own, by how they were asked for.
  void assign_gpus() {
    const std::string visible = spec::value_of(environment_, "CUDA_VISIBLE_DEVICES");
    if (visible.empty() || visible == "NoDevFiles" || visible == "-1") return;
    const std::vector<std::string> devices = split(visible, ',');
    const int seen = static_cast<int>(devices.size());
    const int wanted = replica_.role->gpus.count * replica_.role->bundle;
    const int each = std::clamp(wanted != 0 ? wanted : seen / place_.local_size, 1, seen);
    const auto slot = to_number<uint16_t>(spec::value_of(environment_, gpu_slot_variable));
    device_rank_ = (slot ? *slot : place_.local_rank) % (seen / each);
    std::vector<std::string> indexes;
    for (int i = device_rank_ * each; i < (device_rank_ + 1) * each; ++i) {
      indexes.push_back(std::to_string(i));
      own_devices_.push_back(devices[i]);
    }
    set("SGANG_GPUS", join(indexes, ","));
    // Before driver R570 a process can use only the first MIG instance that it is shown.
    if (visible.find("MIG-") != std::string::npos) show_only_own_gpus();
    // CUDA would otherwise put the fastest first, and Slurm numbers them by bus.
    environment_.try_emplace("CUDA_DEVICE_ORDER", "PCI_BUS_ID");
  }

  void show_only_own_gpus() {
    set("CUDA_VISIBLE_DEVICES", join(own_devices_, ","));
    std::vector<std::string> indexes;
    for (size_t i = 0; i < own_devices_.size(); ++i) indexes.push_back(std::to_string(i));
    set("SGANG_GPUS", join(indexes, ","));
    device_rank_ = 0;
  }

  void master_variables() {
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
    set("LOCAL_RANK", device_rank_);
    set("LOCAL_WORLD_SIZE", place_.local_size);
    set("GROUP_RANK", place_.node_rank);
    set("GROUP_WORLD_SIZE", place_.nodes);
    // Lightning reads Slurm's variables itself, and Slurm sets this only if it was asked that way.
    if (place_.even) set("SLURM_NTASKS_PER_NODE", place_.local_size);
  }

  void deepspeed() {
    set("LOCAL_SIZE", place_.local_size);
    set("CROSS_RANK", place_.node_rank);
    set("CROSS_SIZE", place_.nodes);
  }

  void horovod() {
    set("HOROVOD_RANK", place_.rank);
    set("HOROVOD_SIZE", place_.size);
    set("HOROVOD_LOCAL_RANK", place_.local_rank);
    set("HOROVOD_LOCAL_SIZE", place_.local_size);
    set("HOROVOD_CROSS_RANK", place_.cross_rank);
    set("HOROVOD_CROSS_SIZE", place_.cross_size);
  }

  bool replaces_mpirun() const {
    const spec::Command& command = job_.command_of(*replica_.role);
    const auto launcher = spec::find_launcher(command.arguments);
    return (launcher && launcher->framework == spec::Framework::mpi) ||
           std::ranges::any_of(spec::find_launchers(command.script), [](const auto& one) {
             return one.launcher.framework == spec::Framework::mpi;
           });
  }

  // For scripts. MPI itself asks PMI.
  void open_mpi(int local_rank) {
    set("OMPI_COMM_WORLD_RANK", place_.rank);
    set("OMPI_COMM_WORLD_SIZE", place_.size);
    set("OMPI_COMM_WORLD_LOCAL_RANK", local_rank);
    set("OMPI_COMM_WORLD_LOCAL_SIZE", place_.local_size);
  }

  void tensorflow() {
    // It takes the memory of every GPU that it sees.
    if (!own_devices_.empty()) show_only_own_gpus();
    environment_.erase("TF_CONFIG");
    // A rank that joins a running job is not told its peers.
    if (place_.size == 1 || place_.peers.empty()) return;
    Json cluster = Json::object();
    for (int rank = 0; rank < place_.size; ++rank) {
      // The evaluator only reads checkpoints, and the others must not wait for it.
      const std::string& role = replica_at(job_, rank).role->name;
      if (role != "evaluator") cluster[role].push_back(place_.peers.at(rank));
    }
    set("TF_CONFIG",
        dump_json({{"cluster", cluster},
                   {"task", {{"type", replica_.role->name}, {"index", replica_.index}}},
                   {"environment", "cloud"}}));
  }

  // It takes its rank and the number of ranks from Slurm's variables.
  void jax() {
    set("JAX_COORDINATOR_ADDRESS", master());
    if (!own_devices_.empty()) set("JAX_LOCAL_DEVICE_IDS", environment_["SGANG_GPUS"]);
  }

  const spec::JobSpec& job_;
  const Place& place_;
  Replica replica_;
  Environment& environment_;
  int device_rank_ = place_.local_rank;  // indexes the GPUs that the task sees
  std::vector<std::string> own_devices_;
};

}  // namespace

void add_framework_variables(const spec::JobSpec& job, const Place& place,
                             Environment& environment) {
  Variables(job, place, environment).add();
}

}  // namespace sgang::plan
