#pragma once

#include "launcher/import/sbatch/handover.h"
#include "launcher/import/sbatch/step.h"

namespace sgang::import::sbatch {

// The line that each rank runs for one of srun's programs: its pipeline, without srun and srun's
// options. The batch shell expanded and redirected that once, and now every rank will. So what
// would differ between them is worked out in `setup`, and a file is emptied there and appended to.
std::string command_of(const Step& step, const Step::Part& part, Handover& handover,
                       Script& script);

}  // namespace sgang::import::sbatch
