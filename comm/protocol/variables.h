#pragma once

namespace sgang::protocol::variables {

// From the supervisor to a rank agent. The agent passes none of them on.
inline constexpr const char* port = "SGANG_SUPERVISOR_PORT";
inline constexpr const char* secret = "SGANG_SECRET";
inline constexpr const char* launch = "SGANG_LAUNCH";
inline constexpr const char* record = "SGANG_AGENT_RECORD";
inline constexpr const char* ports = "SGANG_AGENT_PORTS";  // the range in which it listens

// To the tasks of a step that has no supervisor. Slurm passes SLURM_* on even under --export=NONE.
inline constexpr const char* rendezvous = "SLURM_SGANG_RENDEZVOUS";  // PORT:RANGE:SECRET
inline constexpr const char* framework = "SLURM_SGANG_FRAMEWORK";
inline constexpr const char* job = "SLURM_SGANG_JOB";

// From a rank agent to its program.
inline constexpr const char* agent_socket = "SGANG_AGENT_SOCKET";    // see agent_socket.h
inline constexpr const char* rescue_socket = "SGANG_RESCUE_SOCKET";  // if the job allows rescue
// Set for a command that replaces a rank or adds one, while the others are in their run.
inline constexpr const char* joins_late = "SGANG_JOINS_LATE";
inline constexpr const char* member = "SGANG_MEMBER";
inline constexpr const char* pmix_generation = "SGANG_PMIX_GENERATION";
inline constexpr const char* saved_step = "SGANG_SAVED_STEP";
inline constexpr const char* role = "SGANG_ROLE";
inline constexpr const char* role_index = "SGANG_ROLE_INDEX";

// To a command's rank: a private file with the secret for the rendezvous at rank 0.
inline constexpr const char* secret_file = "SGANG_MEETING_FILE";

// To a command's rank that has taken a launcher's place: the launcher's name.
inline constexpr const char* replaced_launcher = "SGANG_REPLACED_LAUNCHER";

// To a command: restart.signal, unless that is TERM.
inline constexpr const char* restart_signal = "SGANG_RESTART_SIGNAL";

}  // namespace sgang::protocol::variables
