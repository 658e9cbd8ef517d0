#pragma once

// A launcher logs in to the other nodes with ssh or pdsh. Under `launch: once` sgang stands in for
// those, and has the command run by its own task there: in the job's container, with its variables.

#include "launcher/rank/launch/context.h"
#include "launcher/rank/launch/link.h"

namespace sgang::rank {

// An MPI takes its nodes and slots from Slurm's variables, and would start its daemons with srun.
// This gives it `nodes`, and the stand-in for ssh.
void describe_nodes_to_mpi(const LaunchContext& context, const std::vector<JobNode>& nodes,
                           process::Environment& environment);
// For the launchers that call ssh or pdsh by name.
void put_logins_on_path(const LaunchContext& context, process::Environment& environment);

// For a command that is ssh or pdsh. Gives its exit status, or nothing if it is for a host that is
// not the job's.
std::optional<int> log_in(const process::Command& command);

// The other end. The command gets `own`, with what the caller has changed in `leaders`.
void serve_login(const Link& link, const process::Environment& leaders,
                 const process::Environment& own);

}  // namespace sgang::rank
