#pragma once

// A task of a step that has no supervisor: of `sgang run COMMAND`, or of srun with the plugin.

#include "launcher/command/launch_search.h"
#include "launcher/job/job_spec.h"
#include "launcher/process/process.h"

namespace sgang::rank {

struct Task {
  std::vector<std::string> command;
  spec::Framework framework{};  // none for the job's
  bool fixed = false;           // the plugin can change a task's environment, and not its command
  pid_t pid = 0;                // of the process that will run the command
};

// Meets the other tasks, runs `node_setup`, and says what to execute. That is nothing for a task
// whose part the node's first task plays.
std::optional<process::Command> prepare_task(const Task& task);

// In a command that srun is given, and that starts in `directory`. With no framework, the tasks
// keep the variables by which the user's batch script has wired them.
spec::Launches launches_in_step(const std::vector<std::string>& command,
                                const std::string& directory, spec::Framework framework);

// Whether the tasks of such a step must meet before they start.
bool needs_rendezvous(spec::Framework framework, bool has_job);

}  // namespace sgang::rank
