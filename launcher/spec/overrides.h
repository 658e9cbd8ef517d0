#pragma once

#include "launcher/yaml/node.h"

namespace sgang::spec {

// Applies each KEY=VALUE of --set to a job file's tree, and drops the keys that it supersedes.
void apply_overrides(yaml::Node& root, const std::vector<std::string>& overrides);

}  // namespace sgang::spec
