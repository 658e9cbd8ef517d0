#pragma once

#include "launcher/jobfile/job_file.h"

namespace sgang::spec {

// Decides whether a command takes its steps through sgang's library: it does if the job has a key
// that means nothing otherwise. Refuses what such a job cannot have.
void complete_stepping(JobFile& file);

}  // namespace sgang::spec
