#pragma once

#include "launcher/host/scratch.h"
#include "launcher/plan/task.h"

namespace sgang::host {

// These two keep whatever the user has set.

// Adds the node's directories, before the job's `env`, which may use them.
void add_directories(const spec::JobSpec& job, const Scratch& scratch,
                     plan::Environment& environment);

// To a rank's whole environment, adds the settings for its port, and moves `pid` to the CPUs near
// that and its GPU. Throws InputError if the node lacks the job's `fabric`. `slurms` is the
// environment that the task began with.
void join_fabric(const spec::JobSpec& job, const plan::Place& place, pid_t pid,
                 const plan::Environment& slurms, plan::Environment& environment);

// Slurm passes on the submit host's limit, which is often too low for RDMA.
void raise_memlock();

}  // namespace sgang::host
