#pragma once

#include "launcher/jobfile/job_file.h"

namespace sgang::spec {

// Completes the settings for sgang.Run, if a command's job has a key that only sgang.Run reads, and
// refuses what such a job cannot have.
void complete_stepping(JobFile& file);

}  // namespace sgang::spec
