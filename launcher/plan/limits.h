#pragma once

// Slurm lets a job that is over its partition's limits wait for ever, unless the site says not to.

#include "launcher/plan/plan.h"

namespace sgang::plan {

struct Excess {
  std::string key;  // of the job file
  std::string cause;
  std::string partition;
  bool has_qos = false;  // which may lift the limit
};

// `partitions` is what `scontrol --oneliner show partition` prints. `otherwise` names the partition
// of a job that gives none, or is empty for the cluster's default.
std::optional<Excess> find_excess(const spec::JobSpec& job, std::string_view partitions,
                                  const std::string& otherwise);

}  // namespace sgang::plan
