#pragma once

// SPANK cannot tell a plugin what is being asked for, so this reads it from the command line.

#include <functional>

#include "launcher/plan/plan.h"

namespace sgang::plan {

// The text of a batch script, or nothing if it cannot be read again.
using ScriptReader = std::function<std::optional<std::string>(const std::string& path)>;

struct Request {
  std::string program;                         // sbatch, salloc or srun
  std::map<std::string, std::string> options;  // by their long names, with a script's directives
  bool complete = true;                        // false if it may have more, which cannot be read
};
Request read_request(const std::vector<std::string>& command, const ScriptReader& read_script);

// What a command line of sbatch, salloc or srun asks for, as far as that is certain.
Shape requested_shape(const std::vector<std::string>& command, const ScriptReader& read_script);

}  // namespace sgang::plan
