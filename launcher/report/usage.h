#pragma once

// Who holds the CPUs and GPUs, and how busy the GPUs are. Use is known for those of the user's own
// jobs, whose agents measure it.

#include "base/json.h"
#include "launcher/queue/observer.h"
#include "launcher/slurm/nodes.h"

namespace sgang::report {

// What `sgang top job --json` and `sgang top node --json` print.
Json usage_by_job(const std::vector<queue::Observed>& jobs);
Json usage_by_node(const std::vector<slurm::Node>& nodes, const std::vector<queue::Observed>& jobs);

}  // namespace sgang::report
