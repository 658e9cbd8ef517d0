#pragma once

#include <optional>

#include "launcher/store/record.h"

namespace sgang::rank {

// A Slurm task of a job: starts the rank's program when the supervisor says so, stays its parent,
// and passes messages between the two. `joining` is the record of the job that a joining job is
// for.
int run_agent(const std::optional<store::Record>& joining);

// After the supervisor's lease has lapsed: if it is really gone, moves the job to a new batch job.
void fall_back(const store::Record& record, bool joining);

}  // namespace sgang::rank
