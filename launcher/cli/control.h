#pragma once

#include "launcher/queue/observer.h"

namespace sgang::cli {

struct Ended {
  bool any = false;                    // there was a job to end
  std::optional<std::string> unsaved;  // why a status could not be written
};
// Cancels those that have not ended, and returns once they have.
Ended end_jobs(std::vector<queue::Observed> jobs);

// The record of the job that is meant, which must be on this cluster.
store::Record record_to_control(const std::string& name);
// Refuses a job that has not ended and is on another.
void require_this_cluster(const store::Record& record, const store::Status& status);

}  // namespace sgang::cli
