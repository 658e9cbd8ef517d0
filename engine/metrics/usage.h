#pragma once

#include <cstdint>

namespace sgang::engine {

// The most bytes that this process has had resident.
uint64_t peak_memory();

}  // namespace sgang::engine
