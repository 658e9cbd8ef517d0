#pragma once

#include "launcher/store/record.h"

namespace sgang::supervisor {

// Runs the job in the present allocation, and returns the exit status for it.
//
// This process is only a keeper. It holds the port and the secret, and starts the supervisor proper
// again if that dies, to take over the ranks where they are.
int keep(const store::Record& record);

// The supervisor proper, as keep() starts it.
int supervise(const store::Record& record, bool take_over);

// Where the supervisor finds the keeper's listening socket.
inline constexpr int listener_fd = 3;
// Where it leaves what `setup` exported, for a successor. That may be secret, so it is in no file.
inline constexpr int kept_exports_fd = 4;

}  // namespace sgang::supervisor
