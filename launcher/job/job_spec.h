#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/enum_names.h"
#include "engine/config/config.h"
#include "launcher/job/resources.h"
#include "launcher/job/units.h"

namespace sgang::spec {

enum class Framework : uint8_t {
  none,
  pytorch,
  tensorflow,
  deepspeed,
  horovod,
  mpi,
  lightning,
  jax
};
SGANG_ENUM_NAMES(Framework, "", "pytorch", "tensorflow", "deepspeed", "horovod", "mpi", "lightning",
                 "jax")

enum class RestartPolicy : uint8_t { on_failure, never, always, exit_code };
SGANG_ENUM_NAMES(RestartPolicy, "on-failure", "never", "always", "exit-code")

// The network between nodes.
enum class Fabric : uint8_t { automatic, infiniband, roce, tcp, none };
SGANG_ENUM_NAMES(Fabric, "auto", "infiniband", "roce", "tcp", "none")

// The option by which Slurm is asked for GPUs.
enum class GpuRequest : uint8_t { automatic, gres, gpus_per_node, gpus_per_task };
SGANG_ENUM_NAMES(GpuRequest, "auto", "gres", "gpus-per-node", "gpus-per-task")

// A list is executed as it is, and a string by bash.
struct Command {
  std::vector<std::string> arguments;
  std::string script;

  bool empty() const { return arguments.empty() && script.empty(); }
};

struct Gpus {
  int count = 0;
  std::string type;

  // "2" or "a100:2".
  static std::optional<Gpus> parse(const std::string& text);
  bool operator==(const Gpus&) const = default;
};

struct SlurmOption {
  std::string name;
  std::optional<std::string> value;

  bool operator==(const SlurmOption&) const = default;
};
using SlurmOptions = std::vector<SlurmOption>;

const SlurmOption* find_option(const SlurmOptions& options, std::string_view name);

// In order, since a value may use the ones above it. An entry with no value unsets the variable.
using Variables = std::vector<std::pair<std::string, std::optional<std::string>>>;

struct Role {
  std::string name = "worker";
  int min_replicas = 1;
  int max_replicas = 1;
  // Both 0 when Slurm is free to place the replicas.
  int nodes = 0;
  int per_node = 0;
  int cpus = 1;
  Gpus gpus;
  std::optional<Mebibytes> memory;  // 0 for all that a node has
  Command command;
  std::optional<RestartPolicy> restart;  // unset for the job's restart.policy
  SlurmOptions slurm;
  // The replicas that one Slurm task stands for: a whole node's under `launch: per-node`.
  int bundle = 1;
  // These add to the job's, or replace them: see JobSpec's env_of() and the like.
  std::vector<std::string> args;
  Variables env;
  SecretVariables secrets;
  Image image;
  std::vector<Volume> volumes;
  std::string workdir;

  int tasks() const { return max_replicas / bundle; }
  int least_tasks() const { return min_replicas / bundle; }
  int tasks_per_node() const { return per_node / bundle; }
  int task_cpus() const { return cpus * bundle; }
  // Whether one request to Slurm can stand for both.
  bool can_share_with(const Role& other) const;
};

// A program of `node_setup` that has an image, variables and volumes of its own.
struct SetupProgram {
  enum class Each : uint8_t { node, rank, job };

  Role keys;         // its name, and those of a role's keys that say what runs
  std::string role;  // whose ranks wait for it; empty for all
  Each each = Each::node;
};
SGANG_ENUM_NAMES(SetupProgram::Each, "node", "rank", "job")

// The signals that a program may be warned with, by their names without "SIG".
const std::map<std::string, int>& warning_signals();

// The settings that name a file or a directory, and are not empty.
std::vector<std::string*> paths_in(engine::TrainConfig& train);

struct Restart {
  RestartPolicy policy = RestartPolicy::on_failure;
  int max = 3;
  // The cap on requeues at the time limit and on request. Unset: none for a command, and no cap for
  // the engine.
  std::optional<int> requeue;
  std::string signal = "TERM";
  Seconds grace{60};
  std::vector<int> requeue_on_exit;
  Seconds silence{20};
  Seconds stall{3600};
  bool rescue = true;
  bool standby = true;

  std::chrono::milliseconds beat_interval() const {
    return std::min<std::chrono::milliseconds>(silence, Seconds(4)) / 4;
  }
  // An agent whose beats have had no answer for this long ends its program. It is longer than the
  // supervisor waits for an agent, so a rank that gives up has always been evicted.
  std::chrono::milliseconds lease() const { return silence + 2 * beat_interval(); }
  // From an agent's SIGTERM for a command that is not wanted, to its SIGKILL.
  static constexpr std::chrono::milliseconds time_to_terminate{3000};
};

// A command whose checkpoints sgang writes: through its library, as with sgang.Run, or by rescue.
struct Stepping {
  bool reproducible = false;
  uint64_t shards = 8;
};

struct Modules {
  bool purge = false;
  std::vector<std::string> use;
  std::vector<std::string> load;

  bool empty() const { return !purge && use.empty() && load.empty(); }
};

// The site's limits, which no job file or flag can loosen.
struct Policy {
  std::optional<int> requeues;
  std::optional<int> joining_jobs;
  Seconds poll{40};  // between two questions to slurmctld about one job
  bool sandbox = true;
  bool dashboard = true;
};

// The TCP ports at which a job may listen. Both are 0 for any.
struct PortRange {
  int first = 0;
  int last = 0;

  // "60001-63000", or "0-0" as Slurm shows no range.
  static std::optional<PortRange> parse(std::string_view text);
  std::string text() const;
  bool any() const { return first == 0; }
  int size() const { return last - first + 1; }
  bool operator==(const PortRange&) const = default;
};

// A job, whatever it was read from. Paths and the values of `env` and of a command list still hold
// their variables.
struct JobSpec {
  std::string directory;  // where relative paths start
  Policy policy;
  std::optional<uint32_t> array_index;  // of one task of an array
  std::string snapshot;                 // of its `code`, once it has been taken
  std::string stage;                    // where its buckets and images are copied to: its record
  // These two are the site's, as it was at submission.
  PortRange ports;
  bool confines_gpus = false;  // Slurm denies a task the GPUs that it has not bound it to

  std::string name;
  SlurmOptions slurm;
  SlurmOptions srun;
  GpuRequest gpu_request = GpuRequest::automatic;
  std::vector<Role> roles;
  std::optional<engine::TrainConfig> train;
  std::optional<Stepping> stepping;
  engine::CheckpointConfig checkpoint;
  Command command;
  Framework framework = Framework::none;
  bool per_node = false;               // the command is a launcher, to start once on each node
  bool once = false;                   // the same, to start on the first node alone
  std::vector<std::string> launchers;  // by name: those that the command starts wherever it runs
  bool whole_nodes = false;            // the ranks share all the CPUs of their nodes
  Modules modules;
  std::string setup;
  std::string node_setup;
  std::vector<SetupProgram> setup_programs;  // `node_setup` as a map
  std::string teardown;
  Seconds teardown_timeout{600};
  Variables env;
  std::string workdir;
  std::vector<std::string> args;
  SecretVariables secrets;
  Image image;
  std::vector<Volume> volumes;
  std::optional<Code> code;
  std::optional<TensorBoard> tensorboard;
  Fabric fabric = Fabric::automatic;
  engine::Collectives collectives = engine::Collectives::automatic;
  Restart restart;
  std::optional<Seconds> deadline;
  std::string success = "all";    // or a role, or a replica
  std::optional<Seconds> linger;  // that the other ranks then get to end by themselves

  const SlurmOption* slurm_option(std::string_view option) const {
    return find_option(slurm, option);
  }
  const Command& command_of(const Role& role) const {
    return role.command.empty() ? command : role.command;
  }
  // A role's own command does not get the arguments of the job's.
  const std::vector<std::string>& args_of(const Role& role) const {
    return role.args.empty() && role.command.empty() ? args : role.args;
  }
  const Image& image_of(const Role& role) const { return role.image.empty() ? image : role.image; }
  const std::string& workdir_of(const Role& role) const {
    return role.workdir.empty() ? workdir : role.workdir;
  }
  Variables env_of(const Role& role) const;
  SecretVariables secrets_of(const Role& role) const;
  std::vector<Volume> volumes_of(const Role& role) const;
  RestartPolicy restart_policy(const Role& role) const {
    return role.restart.value_or(restart.policy);
  }
  // Whether the ranks pass through generations, and sgang writes their checkpoints.
  bool takes_steps() const { return train || stepping; }
  // MPI ends every rank when one dies, and lets none join later.
  bool on_mpi() const { return collectives == engine::Collectives::mpi; }
  // Whether the job's settings let survivors go on without a restart, if the program can.
  bool allows_recovery_in_place() const;
  // Whether they let the programs start again from state that their agents have kept.
  bool allows_rescue() const;
  bool has_setup() const { return !setup.empty() || !modules.empty(); }

  // Slurm's tasks, each with an agent. At most; an elastic job may run with fewer.
  int ranks() const;
  int least_ranks() const;
  // Those of the ranks that are the engine's parameter servers. They come after the workers.
  int servers() const;
  bool elastic() const { return least_ranks() < ranks(); }
  // Whether the roles need more than one component in the allocation.
  bool heterogeneous() const;
};

// Whether this replica must exit with 0 for the job to succeed.
bool decides_success(const JobSpec& job, const Role& role, int index);

// Whether it can name a job or a role. Such a name is safe in a path.
bool is_name(std::string_view name);

}  // namespace sgang::spec
