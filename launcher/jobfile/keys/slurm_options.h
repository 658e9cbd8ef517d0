#pragma once

#include "launcher/job/job_spec.h"
#include "launcher/jobfile/field.h"

namespace sgang::spec {

// Reads the `slurm` section into `job`, whose roles are complete. An option that repeats what the
// roles say is dropped, and one that contradicts them is refused.
void read_slurm_options(const Field& section, JobSpec& job);

// A role's own `slurm`, which says where it runs.
SlurmOptions read_role_options(const Field& section);

}  // namespace sgang::spec
