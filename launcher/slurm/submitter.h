#pragma once

#include <functional>

#include "launcher/slurm/client.h"

namespace sgang::slurm {

// An sbatch that gets no answer may have queued its job. So this looks in the queue before it runs
// sbatch again, also when its caller tries again after an error.
class Submitter {
 public:
  // `is_new` tells a job that this has queued from the earlier ones of the same script. Throws
  // Refusal.
  uint64_t submit(const Batch& batch, const std::function<bool(uint64_t, const JobInfo&)>& is_new);

 private:
  bool unanswered_ = false;
};

}  // namespace sgang::slurm
