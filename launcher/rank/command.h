#pragma once

// What a rank runs. The agent, `sgang task`, the plugin and `sgang engine` all get it from here.

#include "launcher/host/scratch.h"
#include "launcher/plan/task.h"
#include "launcher/process/process.h"

namespace sgang::rank {

// Carries the job's lines to `sgang node-setup`, which runs them and then the rest of its
// arguments.
inline constexpr const char* node_setup_variable = "SGANG_NODE_SETUP";

// A task of a step that has no supervisor. Its command and its directory are srun's.
struct StepTask {
  std::vector<std::string> command;
  pid_t pid = 0;  // of the process that will run the command
};

// The engine or the user's program, with the variables of its place, its framework and its job on
// top of `inherited`, in its container if it has one. Binds the calling thread, or the task, to the
// rank's CPUs. For a `task` it also runs `node_setup`, and waits for that. Throws Error.
process::Command rank_command(const spec::Submission& submission, const plan::Place& place,
                              const host::Scratch& scratch, process::Environment inherited,
                              const std::optional<StepTask>& task = std::nullopt);

}  // namespace sgang::rank
