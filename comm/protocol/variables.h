#pragma once

namespace sgang::protocol::variables {

// From the supervisor to a rank agent. The agent passes none of them on.
inline constexpr const char* port = "SGANG_SUPERVISOR_PORT";
inline constexpr const char* secret = "SGANG_SECRET";
inline constexpr const char* launch = "SGANG_LAUNCH";

// To the tasks of a step that has no supervisor. Slurm passes SLURM_* on even under --export=NONE.
inline constexpr const char* rendezvous = "SLURM_SGANG_RENDEZVOUS";  // PORT:SECRET
inline constexpr const char* framework = "SLURM_SGANG_FRAMEWORK";
inline constexpr const char* job = "SLURM_SGANG_JOB";

// From a rank agent to the engine.
inline constexpr const char* agent_fd = "SGANG_AGENT_FD";
inline constexpr const char* member = "SGANG_MEMBER";
inline constexpr const char* pmix_generation = "SGANG_PMIX_GENERATION";
inline constexpr const char* saved_step = "SGANG_SAVED_STEP";
inline constexpr const char* role = "SGANG_ROLE";
inline constexpr const char* role_index = "SGANG_ROLE_INDEX";

// To a command's rank: a private file with the secret for the rendezvous at rank 0.
inline constexpr const char* secret_file = "SGANG_MEETING_FILE";

// To a command that takes no steps: restart.signal, unless that is TERM.
inline constexpr const char* restart_signal = "SGANG_RESTART_SIGNAL";

// From a rank agent to any other program: a named pipe for the reason why a restart would not help.
inline constexpr const char* failure_pipe = "SGANG_JOB_FAILURE_PIPE";

}  // namespace sgang::protocol::variables
