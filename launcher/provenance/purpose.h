#pragma once

// Tells training from the work that shares its directory, such as an evaluation, by their names.

#include "launcher/provenance/request.h"

namespace sgang::provenance {

// The scripts' names decide, and then the job's. Where neither says, a job trains, and so does an
// `other_command` that runs a script of the project.
bool trains(const std::string& name, const Request& request, bool other_command);

// Whether the command has gained an argument such as --eval-only.
bool turns_from_training(const Request& before, const Request& now);

}  // namespace sgang::provenance
