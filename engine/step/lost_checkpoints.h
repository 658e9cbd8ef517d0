#pragma once

#include "comm/bootstrap/membership.h"

namespace sgang::engine {

// For the rank that is about to choose a checkpoint because no rank has the state. If the job has
// saved before and `directory` now has no checkpoint, starting from step 0 would hide the loss. So
// this tells the supervisor that the job has failed for good, and throws InputError.
void require_checkpoints_not_lost(const std::string& directory, comm::Membership& membership);

}  // namespace sgang::engine
