#pragma once

// The options of sbatch and srun that say nothing of a role's shape.

#include "launcher/import/sbatch/handover.h"
#include "launcher/import/sbatch/step.h"

namespace sgang::import::sbatch {

// One set for each component. Of two options with the same name it has the later.
std::vector<Options> read_header(Script& script);

// Puts `name`, and `slurm.job-name` where Slurm's name cannot be the job's.
void place_name(Options& options, const std::string& path, Node& job, Script& script);
// Puts those of a later component into its role. The others must be the job's too.
void place_role_options(Options& options, Options& jobs, Node& role, Script& script);
void place_sbatch_options(const Options& options, Node& job, Script& script);
// Call it once the job has its `workdir`, which is where srun's relative paths started.
void place_srun_options(const Options& options, Node& job, Handover& handover, Script& script);

}  // namespace sgang::import::sbatch
