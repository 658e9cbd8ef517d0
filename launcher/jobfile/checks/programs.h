#pragma once

// What follows for a job from the programs that it runs: their launchers and their framework.

#include "launcher/jobfile/job_file.h"

namespace sgang::spec {

// Once the roles are complete: checks them against the framework, and settles `success`.
void complete_program(JobFile& file);

}  // namespace sgang::spec
