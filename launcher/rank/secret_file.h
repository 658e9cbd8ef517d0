#pragma once

#include "launcher/host/scratch.h"
#include "launcher/process/process.h"

namespace sgang::rank {

// Writes the secret for the rendezvous at rank 0 to a private file, names that in `environment`,
// and returns its path. A variable would not do, since programs log their environment. It is
// derived from `job_secret`, and is of no use for calling the supervisor.
fs::path write_secret_file(const std::string& job_secret, const host::Scratch& scratch,
                           process::Environment& environment);

}  // namespace sgang::rank
