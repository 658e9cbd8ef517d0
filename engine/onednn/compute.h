#pragma once

#include "cuda/api/compute.h"

namespace sgang::engine {

// This machine's processors, with oneDNN's products and convolutions.
std::unique_ptr<cuda::Compute> make_host_compute();

}  // namespace sgang::engine
