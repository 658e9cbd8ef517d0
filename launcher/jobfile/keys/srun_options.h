#pragma once

#include "launcher/job/job_spec.h"
#include "launcher/jobfile/field.h"

namespace sgang::spec {

// The job file's `srun` section.
SlurmOptions read_srun_options(const Field& section);

}  // namespace sgang::spec
