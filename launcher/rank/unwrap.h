#pragma once

#include "launcher/process/process.h"

namespace sgang::rank {

// If the command is another tool's launcher, makes it the one process that this would have started
// for the rank. Its environment is the rank's. Throws InputError if that would not be the same job.
void unwrap(process::Command& command);

}  // namespace sgang::rank
