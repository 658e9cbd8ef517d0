#include "engine/data/pixels.h"

#include "base/memory.h"

namespace sgang::engine {

SGANG_VECTORIZED void scale_pixels(const uint8_t* __restrict pixels, size_t count,
                                   float* __restrict out) {
  for (size_t i = 0; i < count; ++i) out[i] = static_cast<float>(pixels[i]) * (1.0F / 255);
}

}  // namespace sgang::engine
