#pragma once

#include "launcher/host/scratch.h"
#include "launcher/plan/task.h"

namespace sgang::host {

// Adds what only this node can tell: its directories and its network. It keeps whatever the user
// has set. Throws InputError if the node lacks the job's `fabric`.
void add_variables(const spec::JobSpec& job, const plan::Place& place, const Scratch& scratch,
                   plan::Environment& environment, const fs::path& sysfs = "/sys");

// Slurm passes on the submit host's limit, which is often too low for RDMA.
void raise_memlock();

}  // namespace sgang::host
