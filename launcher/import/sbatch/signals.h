#pragma once

// From --signal and a script's traps to `restart`.

#include "launcher/import/sbatch/launch.h"

namespace sgang::import::sbatch {

// Takes the traps out of the launch's statements, and returns those for EXIT.
Statements place_signals(Launch& launch, const std::optional<Option>& warning, Node& job,
                         Script& script);

}  // namespace sgang::import::sbatch
