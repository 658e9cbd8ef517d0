#pragma once

#include "launcher/job/job_spec.h"

namespace sgang::spec {

// JSON that is a job file for the same job, with its defaults filled in.
std::string canonical_job(const JobSpec& job);

}  // namespace sgang::spec
