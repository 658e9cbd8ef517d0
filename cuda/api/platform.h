#pragma once

#include <string>

namespace sgang::cuda {

// The current GPU's architecture and number of SMs, and the releases of the libraries in the module
// that open_compute() loads. cuBLAS repeats its bits only while these are the same.
std::string describe_platform(const std::string& module);

}  // namespace sgang::cuda
