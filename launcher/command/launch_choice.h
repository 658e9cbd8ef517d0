#pragma once

// Who runs a command that has launchers: every rank, with sgang in the launcher's place, or one
// task of each node or of the job, with the launcher itself.

#include "launcher/command/launch_search.h"

namespace sgang::spec {

// What would differ if every rank ran the command. Empty if nothing would.
struct Difference {
  std::string cause;
  bool tolerable = false;  // it is still the same job

  explicit operator bool() const { return !cause.empty(); }
};
// `ranks` and `per_node` are the job's; 0 where they are not known. `env` is the role's.
Difference difference_in_every_rank(const Launches& launches, int ranks, int per_node,
                                    const Variables& env);

// The same for the launcher alone, in a job that has that many nodes, or 0.
std::string obstacle_to_replacing(const Launcher& launcher, int nodes);

// Whether the launchers start once for the whole job, and not on each node.
bool launches_once(const Launches& launches);

// Whether the command is sure to start its launchers wherever it runs.
bool always_launches(const Launches& launches);

// False if the launchers ask for different counts, and conditions choose among them.
bool counts_are_certain(const Launches& launches);

// These refuse a launcher that may start unseen and then needs sgang: to find the others of so many
// nodes, 0 if that is not known; and to replace the names of hosts. Empty if there is none.
std::string unseen_launcher(const Launches& launches, int nodes);
std::string unseen_hosts(const Launches& launches);

// Refuses a node's rank that is written out, where several nodes run the same command. Empty if
// there is none.
std::string repeated_node_rank(const Launcher& launcher, int nodes);

}  // namespace sgang::spec
