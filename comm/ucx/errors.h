#pragma once

// UCX's failures, of which some show only in its log.

#include <ucs/type/status.h>

#include <cstdint>

namespace sgang::comm::ucx {

// What this thread is doing to a worker, which changes what a line of the log means.
enum class WorkerPhase : uint8_t { other, creating, discarding };
inline thread_local WorkerPhase worker_phase = WorkerPhase::other;

void watch_log();
// Throws Error, saying that UCX cannot do the action.
void check(ucs_status_t status, const char* action);
// Throws InputError once UCX has run out of locked memory, which it would try again for ever.
void require_locked_memory();

}  // namespace sgang::comm::ucx
