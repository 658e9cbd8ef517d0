#pragma once

// The state of a job whose stored status no supervisor keeps current.

#include "launcher/queue/state/job_access.h"

namespace sgang::queue {

// The job will not run again unless someone acts.
inline bool at_rest(const store::Status& status) {
  return store::has_ended(status.state) || status.state == store::State::Suspended;
}

// Whether a stored status is true even with no supervisor.
bool is_settled(const store::Status& status, const store::Request& request);

struct Evidence {
  int64_t now_ms = 0;
  store::Request request;
  std::optional<slurm::JobId> batch_job;
  bool claimed = false;        // someone has taken on replacing the batch job
  bool sandbox_ended = false;  // it was submitted in a sandbox other than this one

  std::string slurm_error;               // why Slurm cannot be asked
  std::optional<slurm::JobInfo> queued;  // squeue's line, if the batch job has not ended
  std::optional<store::SlurmEnd> end;    // from squeue or sacct, if it has
  // The end of what Slurm has lately printed for the job. Nothing if there is no such file.
  std::optional<std::string> output;
};

// Corrects a status that is neither settled nor supervised.
void infer_state(store::Status& status, const Evidence& evidence);

// The evidence that one request to Slurm gives. Throws Error if Slurm cannot be asked.
Evidence gather_evidence(JobAccess& job);

// The stored status, corrected by that evidence where it needs to be.
store::Status current_status(JobAccess& job);

}  // namespace sgang::queue
