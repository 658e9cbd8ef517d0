#pragma once

#include "base/file.h"
#include "launcher/job/expand.h"
#include "launcher/yaml/node.h"

namespace sgang::spec {

// Expands the paths under `slurm` and each role's `slurm`, which Slurm needs before the job has a
// node. Those under `srun` expand on the batch host, so this only refuses a variable that cannot be
// set there.
void expand_option_paths(yaml::Node& job, const fs::path& directory,
                         const Environment& environment);

}  // namespace sgang::spec
