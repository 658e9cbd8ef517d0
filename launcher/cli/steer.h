#pragma once

#include "launcher/store/observer.h"

namespace sgang::cli {

// Cancels those that have not ended, and returns once they have. False if there were none.
bool end_jobs(std::vector<store::Observed> jobs);

// The record of the job that is meant, which must be on this cluster.
store::Record record_to_steer(const std::string& name);
// Refuses a job that has not ended and is on another.
void require_this_cluster(const store::Record& record, const store::Status& status);

}  // namespace sgang::cli
