#pragma once

// The scripts for bash that run a job's `setup`, `node_setup` and `teardown`.

#include "launcher/job/expand.h"
#include "launcher/job/job_spec.h"

namespace sgang::plan {

// The script comes by a descriptor, so that its text is on no command line.
inline constexpr int script_fd = 60;
// Where setup_script() leaves its environment, as `env -0` prints it.
inline constexpr int exports_fd = 61;
// Holds PATH while /etc/profile resets it.
inline constexpr const char* kept_path_variable = "SGANG_KEPT_PATH";

// Stops at the first command of `lines` that fails, and gives its line.
std::string hook_script(const std::string& name, const std::string& lines);
// For a login shell.
std::string setup_script(const spec::JobSpec& job, const spec::Environment& environment,
                         const std::string& directory);

}  // namespace sgang::plan
