#pragma once

// The variables by which each framework finds its peers and its GPU.

#include "launcher/job/job_spec.h"
#include "launcher/plan/place.h"

namespace sgang::plan {

// `environment` has the task's SGANG_* variables already.
void add_framework_variables(const spec::JobSpec& job, const Place& place,
                             spec::Environment& environment);

inline bool needs_peers(const spec::JobSpec& job) {
  return job.framework == spec::Framework::tensorflow;
}
inline bool needs_mpi(spec::Framework framework) {
  return framework == spec::Framework::mpi || framework == spec::Framework::horovod;
}

}  // namespace sgang::plan
