#pragma once

// The checksum of some bytes is the sum, modulo 2^64, of a term for each four of them.

#include "cuda/api/elements.h"

namespace sgang::cuda {

// MurmurHash3's finalizer, of a value that is never zero for a small argument.
SGANG_ELEMENTWISE uint64_t stirred(uint64_t x) {
  x = ~x;
  x = (x ^ (x >> 33)) * 0xFF51AFD7ED558CCD;
  x = (x ^ (x >> 33)) * 0xC4CEB9FE1A85EC53;
  return x ^ (x >> 33);
}

SGANG_ELEMENTWISE size_t checksum_terms(size_t bytes) { return (bytes + 3) / 4; }

SGANG_ELEMENTWISE uint64_t checksum_term(const uint8_t* data, size_t bytes, size_t index) {
  uint32_t word = 0;
  for (size_t i = 0; i < 4 && 4 * index + i < bytes; ++i)
    word |= uint32_t{data[4 * index + i]} << 8 * i;
  return stirred(uint64_t{index} << 32 | word);
}

}  // namespace sgang::cuda
