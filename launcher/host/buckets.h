#pragma once

// A job works on a copy of each bucket, in its record. rclone makes it, and copies changes back.

#include "launcher/process/process.h"
#include "launcher/spec/job_spec.h"

namespace sgang::host {

bool has_buckets(const spec::JobSpec& job);

// Copies those that an earlier allocation has not. Throws Error.
void stage_in(const spec::JobSpec& job, const process::Environment& environment);

// Copies back what is new or changed, and removes the copies. Tries each, and then throws Error for
// those that failed, which it keeps.
void stage_out(const spec::JobSpec& job, const process::Environment& environment);

// The copies that may hold something which their buckets do not.
std::vector<std::string> unsent_copies(const spec::JobSpec& job);
// What to tell the user of those. Empty if there are none.
std::string where_the_data_is(const spec::JobSpec& job);

}  // namespace sgang::host
