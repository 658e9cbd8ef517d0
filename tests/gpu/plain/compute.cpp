// Without oneDNN, the reference stands in for the engine's own arithmetic.

#include "engine/onednn/compute.h"

#include "../reference.h"

namespace sgang::engine {

std::unique_ptr<cuda::Compute> make_host_compute() { return std::make_unique<test::Reference>(); }

}  // namespace sgang::engine
