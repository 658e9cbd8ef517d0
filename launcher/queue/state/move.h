#pragma once

// Gives a job a new batch job. Unlike a requeue, that does not wait for Slurm to give up on a dead
// node.

#include "launcher/queue/state/job_access.h"

namespace sgang::queue {

// Submits a batch job, and makes it the record's own. It avoids the nodes that the ledger has as
// lost in the last ten minutes. Where that leaves too few, it gives up the oldest losses first; if
// it must give up the newest, it waits until Slurm knows of that one itself.
slurm::JobId submit_batch_job(JobAccess& job, const store::Ledger& ledger);

// The same, in place of `old`, which the caller has claimed and then ends. Where the site's limit
// on submitted jobs has no room for both, this cancels `old` first. If the caller runs in that job,
// it must hold SIGTERM, and has Slurm's KillWait.
slurm::JobId replace_batch_job(JobAccess& job, slurm::JobId old, const store::Ledger& ledger);

// The same, but it claims `old` itself. Nothing if someone else has.
// With `again`, the claim may be that of the caller's predecessor, which has died.
std::optional<slurm::JobId> move_job(JobAccess& job, slurm::JobId old, const store::Ledger& ledger,
                                     bool again = false);

// For a batch job as it starts. An sbatch that has timed out may have queued a job all the same,
// which must not run beside the one that the record names. It waits for a submitter that has yet to
// write the record.
bool is_own_batch_job(JobAccess& job, slurm::JobId id);

}  // namespace sgang::queue
