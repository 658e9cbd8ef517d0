#pragma once

// The commands that change a job after it is submitted. Each leaves a request in the record, which
// the supervisor reads several times a second, and acts itself where there is no supervisor.
//
// The caller holds the job's CommandLock, so no two of these run at once. `seen` is the job's
// current status. A command that does not apply to that state throws InputError.

#include <functional>

#include "launcher/job/job_spec.h"
#include "launcher/queue/state/job_access.h"

namespace sgang::queue {

struct Cancellation {
  bool by_supervisor = false;  // which has then run the job's teardown
  // Why the status could not be written. The state is then inferred from the request and Slurm.
  std::optional<std::string> unsaved;
};

// Returns when the job has ended. With `supervisor_first`, Slurm is told only once a live
// supervisor has finished, since Slurm would leave it no more than KillWait.
Cancellation cancel(JobAccess& job, const spec::JobSpec& spec, bool supervisor_first);

// The first and last steps of cancel(), for a caller that cancels many waiting jobs in one request
// to Slurm. Each returns its error, if it could not write.
std::optional<std::string> request_cancel(JobAccess& job);
std::optional<std::string> record_cancelled(JobAccess& job);

// For the supervisor of that batch job, once it has obeyed the request.
void clear_suspend_request(JobAccess& job, slurm::JobId id);
// Returns when the job is suspended.
void suspend(JobAccess& job, const spec::JobSpec& spec, const store::Status& seen);

struct Resumption {
  slurm::JobId id;
  bool resubmitted = false;
  std::optional<std::string> warning;
};

// Releases the batch job if Slurm holds it and `resubmit` is false, and otherwise submits a new
// one. `check` is told which before anything changes. It may throw, and returns a remark for the
// job's events, or "".
Resumption resume(JobAccess& job, const spec::JobSpec& spec, const store::Status& seen,
                  bool resubmit, const std::function<std::string(bool resubmits)>& check);

// `replicas` does not count parameter servers.
void scale(JobAccess& job, const spec::JobSpec& spec, const store::Status& seen, int replicas,
           const std::string& partition);

}  // namespace sgang::queue
