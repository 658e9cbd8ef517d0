#pragma once

// The processes below this one. An agent is their subreaper, so none can leave the family.

#include <sys/types.h>

#include <vector>

namespace sgang::rank {

// Each before its own.
std::vector<pid_t> descendants_of(pid_t ancestor);

// Gives a signal to the processes that will act on it. A wrapper script that does not handle it
// would only die of it, so it is passed over for the nearest processes below that do.
void warn_family(int signal);
void kill_family();

}  // namespace sgang::rank
