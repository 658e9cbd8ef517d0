#pragma once

// sgang starts the ranks itself, and runs a command in each with its launcher taken out. For some
// commands that is another job than the one that was written.

#include "launcher/jobfile/job_file.h"

namespace sgang::spec {

// Refuses those, and takes a launcher's number of restarts where the job gives none.
void check_launchers(JobFile& file, const Environment& environment);

}  // namespace sgang::spec
