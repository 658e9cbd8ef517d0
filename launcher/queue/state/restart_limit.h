#pragma once

#include "launcher/job/job_spec.h"

namespace sgang::queue {

// Whether a job goes on after a failure. `counted_failures` includes this one, and `max` is
// restart.max.
constexpr bool may_restart(spec::RestartPolicy policy, int counted_failures, int max) {
  return policy != spec::RestartPolicy::never && counted_failures <= max;
}

}  // namespace sgang::queue
