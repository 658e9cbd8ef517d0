#pragma once

// What the supervisor has done for a job before its ranks start.

#include "launcher/job/job_spec.h"
#include "launcher/process/process.h"

namespace sgang::host {

bool needs_staging(const spec::JobSpec& job);
// Fetches its images, and checks what would otherwise fail in each rank. Throws Error.
void stage(const spec::JobSpec& job, const process::Environment& environment);

// For a role that runs on the host. These throw InputError.
void require_command_for_host(const spec::JobSpec& job, const spec::Role& role);
void require_namespace_for(const spec::JobSpec& job, const spec::Role& role,
                           const process::Environment& environment);

}  // namespace sgang::host
