#pragma once

// The processes below this one. An agent is their subreaper, so none can leave the family.

namespace sgang::rank {

// Gives a signal to the processes that will act on it. A wrapper script that does not handle it
// would only die of it, so it is passed over for the nearest processes below that do.
void warn_family(int signal);
void kill_family();

}  // namespace sgang::rank
