#pragma once

// Which of a rank's processes a signal is meant for. A program that saves on a signal needs the
// rest to live until it has: its wrappers, its loader's workers, the filters that read its output,
// and the processes that serve its image.

#include "launcher/rank/process_tree.h"

namespace sgang::rank {

struct Recipients {
  // The topmost processes that act on the signal.
  std::vector<ProcessInfo> handlers;
  // Commands with no handler that a shell among `handlers` must see end before it runs its trap.
  std::vector<pid_t> blockers;
  // By the shell among `handlers` that runs them in the background, and may pass the signal on.
  std::multimap<pid_t, ProcessInfo> background;
  // Those of `handlers` that torchrun or its like has started, by that launcher.
  std::multimap<pid_t, pid_t> workers;
  // Processes that have no part in a save, such as a monitor in the background.
  std::vector<pid_t> bystanders;
};

// Among the processes below `root`.
Recipients find_recipients(const ProcessTree& tree, pid_t root, int signal);

// Sends the signal to the handlers below this process. False if there are none.
bool signal_handlers(int signal);
// For a signal that nothing handles: sends it to every process below this one but a container's
// own.
void signal_everyone(int signal);

}  // namespace sgang::rank
