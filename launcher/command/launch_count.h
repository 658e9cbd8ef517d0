#pragma once

#include "launcher/command/launch_search.h"

namespace sgang::spec {

// Whether a script may start a launcher more than once: two in a row, or one in a loop. One in each
// branch of an `if` or a `case` is once.
bool launches_again(const LaunchingScript& script);

}  // namespace sgang::spec
