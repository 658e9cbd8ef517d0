#pragma once

// Each rank runs the whole of a launcher's line, so what would have run once runs in every rank.

#include "launcher/command/launchers.h"
#include "launcher/job/job_spec.h"
#include "launcher/yaml/node.h"

namespace sgang::spec {

// Refuses a script for which that makes a difference. `env` is the role's.
void check_launcher_script(std::string_view script, const Launcher& launcher, const Variables& env,
                           const yaml::Location& where);

}  // namespace sgang::spec
