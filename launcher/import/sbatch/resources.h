#pragma once

// From the tasks, CPUs, GPUs and memory that sbatch and srun are asked for, to a role.

#include "launcher/import/sbatch/step.h"
#include "launcher/job/job_spec.h"

namespace sgang::import::sbatch {

// What Slurm makes of one list of options. A count is 0 where they leave it open.
struct Resources {
  int nodes = 0;
  int tasks = 1;
  bool tasks_given = false;
  int per_node = 0;  // as asked for, which beside a number of tasks is only a limit
  int cpus = 0;
  int cpus_per_gpu = 0;
  // By node for `gres` and `gpus_per_node`, by task for `gpus_per_task`, and otherwise in all.
  spec::Gpus gpus;
  spec::GpuRequest gpu_request = spec::GpuRequest::automatic;
  Location where;
  Location gpus_where;

  // Those of Slurm's variables in the batch script that follow from these.
  spec::Environment variables() const;
};

// Takes the options that it reads.
Resources read_allocation(Options& options, Script& script);
// What srun with these options runs in that allocation.
Resources read_step(const Resources& allocation, Options& options, Script& script);
// For a program that the batch shell starts, which has all that the job has on its node.
Resources without_step(const Resources& allocation);

// Takes the memory from sbatch's options, and adds to them what a role cannot say. In a
// heterogeneous job that is left out.
Node role_for(const Resources& resources, Options& options, bool heterogeneous, Script& script);

}  // namespace sgang::import::sbatch
