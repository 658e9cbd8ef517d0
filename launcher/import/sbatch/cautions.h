#pragma once

// Statements that would not do in a job file what they did in the script.

#include "launcher/import/sbatch/launch.h"
#include "launcher/import/sbatch/names.h"
#include "launcher/import/sbatch/resources.h"

namespace sgang::import::sbatch {

// Names each, and takes those out of the launch that would do harm or nothing. `secrets` are the
// variables that stand for what was written in the script.
void review_statements(Launch& launch, const NameSet& secrets, Script& script);

// For a launcher whose processes may be others than in the script.
void review_launcher(const Launch& launch, const Resources& role, bool exclusive, Script& script);

// Where the job asks Slurm for less than the script did, names the lines that depend on that.
void review_allocation(const Launch& launch, const Resources& before, const Resources& after,
                       Script& script);

}  // namespace sgang::import::sbatch
