#pragma once

#include "launcher/job/job_spec.h"

namespace sgang::supervisor {

// For a step with no supervisor. Starts a process in the background that tells each task its place
// once all have called, and runs the job's `setup` for them. It ends then, or when `srun` does.
// Returns the value for variables::rendezvous.
std::string open_rendezvous(const spec::JobSpec& job, pid_t srun);

}  // namespace sgang::supervisor
