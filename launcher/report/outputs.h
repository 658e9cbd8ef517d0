#pragma once

// Where a job's checkpoints and unsent data are, as seen from outside its ranks.

#include "launcher/store/record.h"

namespace sgang::report {

// A directory, or s3://... once they are only in a bucket. Empty if the job never started, or each
// rank had them in a volume of its own.
std::string checkpoints_of(const store::Record& record, const store::Status& status);

// Its job, with the copies of buckets where the record is now. The home may have moved.
spec::JobSpec job_in(const store::Record& record);
// The copies of buckets in the record that may hold what the buckets do not.
std::vector<std::string> unsent_data(const store::Record& record);
// The command that sends them.
std::string push_command(const store::Record& record);

}  // namespace sgang::report
