#pragma once

#include "launcher/import/tree.h"

namespace sgang::import {

// The `spec` of a ClusterTrainingRuntime that comes with Trainer 2.3, with every value placed at
// `name`. Throws InputError if it has none of that name.
Node standard_runtime(const Node& name);

}  // namespace sgang::import
