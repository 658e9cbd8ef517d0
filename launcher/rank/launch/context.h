#pragma once

// A launcher that starts anywhere below a rank's command is handed to `sgang intercept`: by the
// start-up hook if it is a Python program, and otherwise by a stand-in on PATH. This sets those up,
// and tells them of the rank.

#include "launcher/plan/task.h"
#include "launcher/process/process.h"

namespace sgang::rank {

inline constexpr const char* context_variable = "SGANG_LAUNCH_CONTEXT";
// The words that start sgang, each on a line.
inline constexpr const char* program_variable = "SGANG_PROGRAM";
// What the hook does where torchrun's code is about to start workers: "ask" sgang, or become the
// "worker".
inline constexpr const char* torchrun_variable = "SGANG_TORCHRUN";

struct JobNode {
  protocol::Endpoint first;  // of its first task
  int tasks = 0;
};

struct LaunchContext {
  std::string step;  // Slurm's, since a step or a job that the rank starts inherits all this
  bool supervised = false;
  bool per_node = false;
  bool once = false;
  std::vector<std::string> launchers;  // those that every task is known to start
  bool alone = false;                  // no other task has its command

  plan::Place place;  // without peers
  int bundle = 1;
  int cpus = 0;  // for each replica; 0 if that is not known
  int gpus = 0;
  std::string scratch;
  // The variables that sgang has set for a rank or a launcher, and that the job has left as they
  // were.
  process::Environment defaults;
  process::Environment gpu_lists;  // as they were when the rank's GPU was chosen

  // Under `launch: once`.
  std::vector<JobNode> nodes;
  std::vector<protocol::Endpoint> neighbours;  // the other tasks of this node

  // Where the hook is, and the stand-ins.
  std::string hook;
  std::string stand_ins;

  // The tasks of this node that run the command.
  int sharers() const { return per_node || once ? 1 : place.local_size; }
  // The replicas that one of those stands for.
  int replicas() const { return once ? place.local_size : bundle; }
};

// `inherited` is the rank's environment before the job changed it.
LaunchContext describe_rank(const spec::JobSpec& job, const plan::Place& place, bool supervised,
                            const process::Environment& inherited,
                            const process::Environment& environment);
void store_context(const LaunchContext& context, process::Environment& environment);
// Nothing outside the step that it was made for.
std::optional<LaunchContext> load_context(const process::Environment& environment);

// For a command whose environment has a context, and is final. `sgang` and `package` are the words
// that start sgang and its Python directory, as the command sees them.
void watch_for_launchers(process::Command& command, const std::vector<std::string>& sgang,
                         const fs::path& package);
// So that a launcher which runs now, and what it starts, are left alone.
void stop_watching(process::Environment& environment);
// Gives Python the hook, also where the command has replaced PYTHONPATH.
void add_hook(const LaunchContext& context, process::Environment& environment);

// Links these names in `directory` to the script that calls `sgang intercept`.
void link_stand_ins(const LaunchContext& context, const fs::path& directory,
                    const std::vector<std::string>& names);

}  // namespace sgang::rank
