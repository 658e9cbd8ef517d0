#pragma once

#include "launcher/jobfile/job_file.h"

namespace sgang::spec {

// Refuses a job that its `collectives` cannot carry. After its roles and Slurm options are read.
void check_collectives(const JobFile& file);

}  // namespace sgang::spec
