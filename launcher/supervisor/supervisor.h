#pragma once

#include <array>

#include "launcher/store/record.h"

namespace sgang::supervisor {

// Runs the job in the present allocation, and returns the exit status for it.
//
// This process is only a keeper. It holds the port, the secret and the snapshot, and starts the
// supervisor proper again if that dies, to take over the ranks where they are.
int keep(const store::Record& record);

// The supervisor proper, as keep() starts it.
int supervise(const store::Record& record);

// Where the supervisor finds the keeper's listening socket.
inline constexpr int listener_fd = 3;
// Where it leaves what `setup` exported, for a successor. That may be secret, so it is in no file.
inline constexpr int kept_exports_fd = 4;
// The two files of its SnapshotStore.
inline constexpr std::array<int, 2> snapshot_fds{5, 6};
// The last signal that the keeper has had. A supervisor may have died before it could act on it.
inline constexpr const char* signal_variable = "SGANG_KEEPER_SIGNAL";

}  // namespace sgang::supervisor
