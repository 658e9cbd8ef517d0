#pragma once

// A record, and the batch job that stands for it in Slurm's queue.

#include "launcher/slurm/client.h"
#include "launcher/store/record.h"

namespace sgang::queue {

std::optional<slurm::JobId> batch_job(const store::Origin& origin);

// Writes a script for the submission to `script`, and gives what sbatch needs for it. Slurm's own
// messages go to `output`, in which Slurm expands patterns such as %a.
slurm::Batch write_script(spec::Submission submission, const fs::path& script,
                          const std::string& output, const fs::path& record);

// False where Slurm has given the record's job id out again.
bool stands_for(const slurm::JobInfo& job, const store::Record& record);

// Slurm's view of a batch job of the record. Nothing if it is gone, or belongs to another cluster.
std::optional<slurm::JobInfo> queued_job(const store::Record& record, slurm::JobId id);

}  // namespace sgang::queue
