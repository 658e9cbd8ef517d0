#pragma once

// SPANK cannot tell a plugin what is being asked for, so this reads it from the command line.

#include <functional>

#include "launcher/plan/plan.h"

namespace sgang::plan {

// The text of a batch script, or nothing if it cannot be read again.
using ScriptReader = std::function<std::optional<std::string>(const std::string& path)>;

struct Request {
  std::string program;  // sbatch, salloc or srun
  std::map<std::string, std::string>
      options;  // by their long names, with a script's directives; ":" for several components
  bool complete = true;  // false if it may have more, which cannot be read
  // Whether Slurm's defaults certainly apply to all that is not in `options`. Never for srun, which
  // takes the rest from the allocation around it.
  bool takes_defaults = false;
};
Request read_request(const std::vector<std::string>& command, const ScriptReader& read_script);

// The tasks and nodes that it asks for, as far as that is certain.
Shape requested_shape(const Request& request);

}  // namespace sgang::plan
