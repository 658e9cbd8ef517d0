#pragma once

// What becomes of a launcher when it starts in a rank. The rank takes its place, or the launcher
// runs, or it is refused.

#include "launcher/process/process.h"

namespace sgang::rank {

// Gives the command to execute in the launcher's process. `direct` says that every task is starting
// this launcher. Throws InputError for a refusal, and sees to it that the other ranks end too.
process::Command intercept(process::Command command, bool direct);

}  // namespace sgang::rank
