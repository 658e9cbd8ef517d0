#pragma once

#include "launcher/job/job_spec.h"

namespace sgang::spec {

// The job as it would be if every role ran this program, and had none of its own keys for that.
// What starts, fetches or checks a rank's program can then do the same for this one.
JobSpec job_running(const JobSpec& job, const SetupProgram& program);

}  // namespace sgang::spec
