#pragma once

// `launch: once`. Rank 0 runs the command. The first task of each other node starts there what the
// command's launcher asks for, and every task lasts as long as the command.

#include "launcher/process/process.h"

namespace sgang::rank {

// Rank 0 becomes the command. The others return their exit status.
int run_once(process::Command command);

// Gives this process the CPUs that Slurm has bound all of the node's tasks to. Throws InputError
// if it sees only some of their GPUs.
void take_over_node(const process::Environment& environment);

}  // namespace sgang::rank
