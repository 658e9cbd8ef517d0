#pragma once

#include "launcher/job/expand.h"
#include "launcher/jobfile/job_file.h"

namespace sgang::spec {

// Writes what `train.deepspeed_config` says into the tree of the `train` section, which must then
// be read again. The job's roles must be complete.
void merge_deepspeed_config(JobFile& file, const Environment& environment);

}  // namespace sgang::spec
