#pragma once

#include "launcher/spec/job_file.h"

namespace sgang::spec {

// The part of complete_and_check() that is for a job with `train`. It leaves the workers as the
// first role, and any parameter servers as the second.
void complete_train(JobFile& file);

}  // namespace sgang::spec
