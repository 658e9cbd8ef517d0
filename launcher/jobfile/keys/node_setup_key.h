#pragma once

// `node_setup`: lines for bash, or a map of programs.

#include "launcher/jobfile/keys/keys.h"

namespace sgang::spec {

void read_setup_programs(const Field& field, JobSpec& job);
Json write_node_setup(Target target);

}  // namespace sgang::spec
