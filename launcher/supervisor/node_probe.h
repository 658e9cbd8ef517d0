#pragma once

#include "base/clock.h"
#include "launcher/process/process.h"

namespace sgang::supervisor {

// Finds the nodes of the allocation on which no task can start. Slurm hands out a dead node until
// it notices, by default after five minutes. One such node aborts the whole step, so only srun's
// complaint tells it from those whose tasks had no time to report.
class NodeProbe {
 public:
  NodeProbe(size_t components, process::Environment environment);
  NodeProbe(const NodeProbe&) = delete;
  NodeProbe& operator=(const NodeProbe&) = delete;
  ~NodeProbe();

  // Nothing until it is known.
  std::optional<std::vector<std::string>> dead_nodes();

 private:
  Fd complaints_ = process::memory_file("");
  pid_t srun_ = 0;
  Clock::time_point deadline_ = Clock::now() + 90s;
};

}  // namespace sgang::supervisor
