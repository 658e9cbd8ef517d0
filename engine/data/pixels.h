#pragma once

#include <cstddef>
#include <cstdint>

namespace sgang::engine {

// From 0..255 to 0..1.
void scale_pixels(const uint8_t* pixels, size_t count, float* out);

}  // namespace sgang::engine
