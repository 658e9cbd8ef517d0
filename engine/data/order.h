#pragma once

#include <bit>
#include <cstdint>

#include "engine/model/random.h"

namespace sgang::engine {

// The sample at `position` in an epoch's shuffle of `size` samples. It needs no memory and no
// history, so any rank can find any batch. Checkpoints rely on it staying as it is.
//
// A Feistel network permutes the numbers below a power of four; results past the end are fed back
// in until one lands inside.
constexpr uint64_t shuffled(uint64_t seed, uint64_t epoch, uint64_t size, uint64_t position) {
  const uint64_t key = derive(derive(seed, "order"), epoch);
  const auto half = static_cast<unsigned>(std::bit_width(size) + 1) / 2;
  const uint64_t mask = (uint64_t{1} << half) - 1;
  do {
    for (uint64_t round = 0; round < 6; ++round) {
      const uint64_t right = position & mask;
      position =
          right << half | ((position >> half) ^ (scramble(key + (right << 3 | round)) & mask));
    }
  } while (position >= size);
  return position;
}

}  // namespace sgang::engine
