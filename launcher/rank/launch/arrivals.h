#pragma once

// A launcher that nothing has foreseen may be starting in every rank, or in one for a purpose of
// its own. The ranks of a node find out which through their scratch directory.

#include "launcher/rank/launch/start.h"

namespace sgang::rank {

enum class Arrivals : uint8_t {
  only_this,  // no other task of the node starts a launcher for that program
  alike,      // they all do, with the same arguments
  different,  // they all do, with other arguments
};

// Waits for the node's other tasks, which get the same answer. Throws InputError if only some come.
Arrivals await_other_tasks(const LauncherStart& start);

}  // namespace sgang::rank
