#pragma once

#include "launcher/yaml/node.h"

namespace sgang::spec {

// Applies each KEY=VALUE of --set to a job file's tree, and drops the keys that it supersedes.
void apply_overrides(yaml::Node& root, const std::vector<std::string>& overrides);

// An option of `sgang run` or `sgang train` that stands for a key. In the path, "*" is the job's
// only role.
struct Flag {
  std::string option;
  std::vector<std::string> path;
  std::string value;
  bool is_yaml = false;  // the value is a list or a map
};
void apply_flags(yaml::Node& root, const std::vector<Flag>& flags);

// Turns a section that was written as one word, such as `optimizer: sgd`, into a map.
void spell_out(yaml::Node& section);
// The entry of a map, which is added at `where` if it is missing.
yaml::Node& entry(yaml::Node& map, const std::string& key, const yaml::Location& where);

// The one spelling of a key under `slurm` or `srun`.
std::string option_name(std::string key);

}  // namespace sgang::spec
