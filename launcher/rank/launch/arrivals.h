#pragma once

// A launcher that nothing has foreseen may be starting in every rank, or in one for a purpose of
// its own. The ranks of a node find out which through their scratch directory.

#include "launcher/rank/launch/start.h"

namespace sgang::rank {

// Whether the node's other tasks start a launcher for the same program. It waits for them, and they
// all get the same answer. Throws InputError in one that comes after the others have given up.
bool all_tasks_arrive(const LauncherStart& start);

}  // namespace sgang::rank
