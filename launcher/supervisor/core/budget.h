#pragma once

// Which failures count against restart.max, and how long to wait after one.

#include "launcher/supervisor/core/context.h"
#include "launcher/supervisor/core/exits.h"

namespace sgang::supervisor {

Duration back_off(int failures);

// Counts a failure of this member, unless it was already running at the last counted failure and no
// generation has begun since: ranks that fail together count once.
void count_failure(Context& context, MemberId member, const Failure& failure);

// Whether the job may go on after the failures counted so far. `spare` failures are allowed beyond
// restart.max.
bool within_budget(const Context& context, const Slot& failed, int spare = 0);

// Counts a failure that a script has brought about itself, as by an exception. The other ranks may
// finish each step in which it does so, and steps do not start this count again. False if the rank
// has had too many.
bool count_error(const Context& context, Slot& slot, const Failure& failure);

// The same for a rescued script, whose errors are counted together whichever rank is blamed.
bool count_script_error(Context& context, const Failure& failure);

// A step that no rank had taken before starts the count again.
void count_progress(Context& context, uint64_t step);

// Slurm is ending the job or is down, which explains the doubtful failures since it last ran.
void forgive_doubtful_failures(Context& context);

}  // namespace sgang::supervisor
