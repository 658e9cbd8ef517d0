#pragma once

#include "launcher/jobfile/job_file.h"

namespace sgang::spec {

// These work out what follows from several keys together, and refuse what they cannot mean
// together: first for the name and each role, and then for the rest.
void complete_roles(JobFile& file);
void complete_and_check(JobFile& file);

// For a job or a role. Such a name is safe in a path.
bool is_name(std::string_view name);

}  // namespace sgang::spec
