#pragma once

// sgang can take a launcher's place only by running the whole command in every rank. This judges
// whether that makes a difference.

#include "launcher/command/launch_search.h"

namespace sgang::spec {

// Why it would, as "\"tar\" would run in every rank, and not once". Empty if it would not. `env` is
// the role's. With `silent`, it also counts that a command prints.
std::string harm_in_every_rank(const LaunchingScript& script, const Variables& env, bool silent);

}  // namespace sgang::spec
