#pragma once

#include <map>
#include <string>

#include "launcher/job/job_spec.h"

namespace sgang::spec {

// The settings that affect what training produces, by their keys in the job file. A checkpoint
// records them, and resuming with other values is refused. So the text for an existing job must
// never change: a new key is left out while it has its default.
std::map<std::string, std::string> result_settings(const JobSpec& job);

}  // namespace sgang::spec
