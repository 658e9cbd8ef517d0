#pragma once

// What a job file may ask for where no supervisor runs it, as under --sgang-job.

#include "launcher/jobfile/job_file.h"
#include "launcher/plan/request.h"

namespace sgang::cli {

struct Unmet {
  std::string key;
  std::string what;
};

// The first thing in the file that the tasks of a step would go without. `request` is the command
// line that starts the step, or that asks for its allocation.
std::optional<Unmet> unmet_in_step(const spec::JobFile& file, const plan::Request& request);

}  // namespace sgang::cli
