#pragma once

// sgang can take a launcher's place only by running the whole command in every rank. This judges
// whether that makes a difference.

#include "launcher/command/launch_search.h"

namespace sgang::spec {

// What counts, beside work that is repeated and values that differ from process to process.
struct AlsoHarmful {
  bool printing = false;
  bool across_nodes = false;  // values that differ from node to node
};

// Why it would, as "\"tar\" would run in every rank, and not once". Empty if it would not. `env` is
// the role's.
std::string harm_in_every_rank(const LaunchingScript& script, const Variables& env,
                               AlsoHarmful also);

}  // namespace sgang::spec
