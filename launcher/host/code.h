#pragma once

#include "launcher/job/job_spec.h"
#include "launcher/process/process.h"

namespace sgang::host {

// Copies the job's `code` to `target`, which must not exist, and sets its `snapshot`. `skipped` is
// left out of a folder. Gives a few words on what was taken. On an error, no copy is left.
std::string take_snapshot(spec::JobSpec& job, const fs::path& target, const fs::path& skipped);

}  // namespace sgang::host
