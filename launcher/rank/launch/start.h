#pragma once

#include "launcher/command/launchers.h"
#include "launcher/rank/launch/context.h"

namespace sgang::rank {

// A launcher that is starting.
struct LauncherStart {
  process::Command command;
  LaunchContext context;
  spec::Launcher launcher;
  bool expected = false;  // every task that runs the command starts it
};

// What a launcher reads in the rank. The options that sgang has set for one that it might not see
// are left out, since they are not the user's wish.
spec::LauncherSetting launcher_setting(const LaunchContext& context,
                                       process::Environment environment);

// The one process that the launcher would have started for this rank.
process::Command as_worker(LauncherStart start);

// These let the launcher itself run, and tell it what the line has left open. The first is for one
// that starts on each node, and the second for one that logs in to the others. They throw
// InputError where it would wait for ever.
process::Command with_rendezvous(LauncherStart start);
process::Command with_nodes(LauncherStart start);

// What both do to its environment, where it starts `workers` on this node. 0 is for not known.
void leave_task_to_launcher(LauncherStart& start, int workers);

// The processes that it would start on this node, if it alone ran there. 0 if that is not known.
int workers_on_node(const LauncherStart& start);

// Shows the process only the GPUs that the launcher names by number, if it sees those and more.
// Otherwise the numbers are another machine's, and Slurm has chosen.
void choose_gpus(const std::vector<int>& numbers, process::Environment& environment);
// accelerate's --gpu_ids.
std::vector<int> gpu_ids(const spec::Launcher& launcher);

}  // namespace sgang::rank
