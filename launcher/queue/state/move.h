#pragma once

// Gives a job a new batch job. Unlike a requeue, that does not wait for Slurm to give up on a dead
// node.

#include "launcher/queue/state/job_access.h"

namespace sgang::queue {

// Submits a batch job, and makes it the record's own. It avoids the nodes that the ledger has as
// lost in the last ten minutes. Where that leaves too few, it gives up the oldest losses first; if
// it must give up the newest, it waits until Slurm knows of that one itself.
slurm::JobId submit_batch_job(JobAccess& job, const store::Ledger& ledger);

// The same, in place of `old`, which the caller then ends. Nothing if someone else has claimed it.
std::optional<slurm::JobId> move_job(JobAccess& job, slurm::JobId old, const store::Ledger& ledger);

}  // namespace sgang::queue
