#pragma once

// The site's settings, from `scontrol show config`. All of these make one request between them, at
// most. They throw Refusal, and find nothing set where Slurm is not installed.

#include <string>

#include "launcher/job/job_spec.h"
#include "launcher/slurm/settings.h"

namespace sgang::slurm {

const Settings& settings();

std::string cluster_name();
// Whether it holds a task to its memory by polling the task's own process group, and no other.
bool limits_memory_by_process_group();
// Whether a task that is bound to some GPUs cannot open the others of its step.
bool confines_gpus();
// Whether a filter may change a job as it is submitted, or a QOS lift its partition's limits.
bool may_adjust_jobs();
// Whether its switch plugin keeps different jobs from reaching each other over the fabric.
bool isolates_job_networks();
spec::PortRange srun_ports();
// SlurmdTimeout: how long Slurm may take to notice that a node has died.
spec::Seconds node_timeout();

}  // namespace sgang::slurm
