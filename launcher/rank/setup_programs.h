#pragma once

// A rank whose `node_setup` has programs starts as `sgang setup-programs`, which runs them in order
// and then becomes the rest of its arguments. It is the agent's child, so that the agent goes on
// answering. Each program's arguments and variables travel in the environment, where no other user
// sees them.

#include "launcher/rank/command.h"

namespace sgang::rank {

// As rank_command(), behind the job's programs if it has any.
process::Command command_after_setup(const spec::Submission& submission, const plan::Place& place,
                                     const host::Scratch& scratch,
                                     const process::Environment& inherited);

// `sgang setup-programs`. Throws Error if one fails.
[[noreturn]] void run_setup_programs(process::Command command);

}  // namespace sgang::rank
