#pragma once

#include "launcher/process/process.h"

namespace sgang::rank {

// Moves this process, which must have one thread, to the directory and the view of the files that a
// rank's program has, in its container or among its volumes, and gives the program's environment.
process::Environment join_namespaces(pid_t program);

}  // namespace sgang::rank
