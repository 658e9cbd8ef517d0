#pragma once

#include "launcher/yaml/node.h"

namespace sgang::spec {

// Applies each KEY=VALUE of --set to a job file's tree, and drops the keys that it supersedes.
void apply_overrides(yaml::Node& root, const std::vector<std::string>& overrides);

// An option of `sgang run` that stands for a key. In the path, "*" is the job's only role.
struct Flag {
  std::string option;
  std::vector<std::string> path;
  std::string value;
};
void apply_flags(yaml::Node& root, const std::vector<Flag>& flags);

// The one spelling of a key under `slurm` or `srun`.
std::string option_name(std::string key);

}  // namespace sgang::spec
