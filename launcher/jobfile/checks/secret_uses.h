#pragma once

#include "launcher/jobfile/job_file.h"

namespace sgang::spec {

// Every user of a node can read the command lines of its processes. So this refuses a job that
// would put on one a secret, a variable that is made from one, or the password in a URL.
void require_hidden_secrets(const JobFile& file, const Environment& environment);

}  // namespace sgang::spec
