#pragma once

// The variables by which each framework finds its peers and its GPU.

#include <set>

#include "launcher/job/job_spec.h"
#include "launcher/plan/place.h"

namespace sgang::plan {

// `environment` has the task's SGANG_* variables already.
void add_framework_variables(const spec::JobSpec& job, const Place& place,
                             spec::Environment& environment);

// After the job's `env` has set the list of GPUs `list`: sets anew those variables that index it,
// except for the ones in `kept`.
void update_gpu_variables(const spec::JobSpec& job, const Place& place, const std::string& list,
                          const std::set<std::string>& kept, spec::Environment& environment);

// For a rank that takes a launcher's place. `list` names the list of GPUs that the rank's command
// has set, if it has.
void add_launchers_variables(spec::Framework framework, const Place& place, int gpus,
                             const std::string& list, spec::Environment& environment);

inline bool needs_peers(const spec::JobSpec& job) {
  return job.once || job.framework == spec::Framework::tensorflow;
}
inline bool needs_mpi(spec::Framework framework) {
  return framework == spec::Framework::mpi || framework == spec::Framework::horovod;
}

}  // namespace sgang::plan
