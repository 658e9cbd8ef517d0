#pragma once

// A record, and the batch job that stands for it in Slurm's queue.

#include <functional>

#include "launcher/slurm/client.h"
#include "launcher/store/record.h"

namespace sgang::store {

std::optional<slurm::JobId> batch_job(const Origin& origin);

// Hands sbatch a script for the submission, which is kept at `script`. Slurm's own messages go to
// `output`, in which it sees patterns.
uint64_t submit_script(spec::Submission submission, const fs::path& script,
                       const std::string& output, const fs::path& record);

// Submits the record's script, and makes the new batch job the record's own. It also avoids the
// nodes that the job has lost of late.
slurm::JobId enqueue(const Record& record, std::vector<std::string> excluded_nodes = {});

// Submits a new batch job to carry on from `old`, which the caller then ends. Unlike a requeue,
// that does not wait for Slurm to give up on a dead node. Nothing, if someone else is doing it.
// `before` runs once it is settled that we are.
std::optional<slurm::JobId> succeed(const Record& record, slurm::JobId old,
                                    const std::vector<std::string>& excluded_nodes = {},
                                    const std::function<void()>& before = {});

// False where Slurm has given the record's job id out again.
bool stands_for(const slurm::JobInfo& job, const Record& record);

// Slurm's view of the record's batch job. Nothing if it is gone, or belongs to another cluster.
std::optional<slurm::JobInfo> queued_job(const Record& record);

// Observer's status of one record.
Status observe(const Record& record);

}  // namespace sgang::store
