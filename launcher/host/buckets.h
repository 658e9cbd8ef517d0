#pragma once

// A job works on a copy of each bucket, in its record. rclone makes it, and copies changes back.

#include "launcher/job/job_spec.h"
#include "launcher/process/process.h"

namespace sgang::host {

bool has_buckets(const spec::JobSpec& job);

// Copies those that an earlier allocation has not. Throws Error.
void stage_in(const spec::JobSpec& job, const process::Environment& environment);

// Copies back what is new or changed, and removes the copies. Tries each, and then throws Error for
// those that failed, which it keeps, and for changes that had to go elsewhere in their bucket.
// Jobs that share a `lock_file` do not write the same name at once.
void stage_out(const spec::JobSpec& job, const fs::path& lock_file,
               const process::Environment& environment);

// Before `job` takes its copies: sends what `earlier` has not sent to the buckets that `job` writes
// to, with the keys of `job`. Throws Error.
void send_earlier_copies(const spec::JobSpec& job, const spec::JobSpec& earlier,
                         const fs::path& lock_file, const process::Environment& environment);
// Whether that would leave none of them unsent.
bool takes_over_copies(const spec::JobSpec& job, const spec::JobSpec& earlier);

// The copies that may hold something which their buckets do not.
std::vector<std::string> unsent_copies(const spec::JobSpec& job);
// What to tell the user of those. Empty if there are none.
std::string where_the_data_is(const spec::JobSpec& job);

}  // namespace sgang::host
