#pragma once

// The named socket at which a rank's agent listens for the rank's processes. A caller's first
// message says what it wants: Hello asks to be the rank's line to the supervisor, and Failed only
// reports. The agent answers Hello with Started, or closes the connection.

#include "base/file.h"
#include "comm/protocol/messages.h"

namespace sgang::protocol {

// The path may be of any length. These give an empty descriptor, and set errno, if they fail.
Fd listen_at_path(const fs::path& path);
Fd connect_to_path(const fs::path& path);

// The process at the other end.
pid_t peer_of(int socket);

// False if the agent has turned this process away.
bool ask_for_line(int socket);

// For a process that does not have the line. Does nothing where there is no agent.
void report_failure_to_agent(const std::string& reason, bool fails_rank = false);

}  // namespace sgang::protocol
