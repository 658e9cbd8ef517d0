#pragma once

#include "launcher/spec/job_file.h"

namespace sgang::spec {

// Works out what follows from several keys together, and refuses what they cannot mean together.
void complete_and_check(JobFile& file);

// For a job or a role. Such a name is safe in a path.
bool is_name(std::string_view name);

}  // namespace sgang::spec
