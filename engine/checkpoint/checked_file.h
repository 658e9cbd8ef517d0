#pragma once

// What shards and parts have in common: the manifest has the size and the checksum of each.

#include <xxhash.h>

#include <memory>

#include "base/file.h"

namespace sgang::checkpoint {

inline constexpr uint64_t largest_header = 100'000'000;  // as safetensors has it
// A block is hashed while it is still in the cache.
inline constexpr size_t block_bytes = size_t{1} << 20;

class Checksum {
 public:
  Checksum() { XXH3_64bits_reset(state_.get()); }
  void add(const void* data, size_t size) { XXH3_64bits_update(state_.get(), data, size); }
  uint64_t value() const { return XXH3_64bits_digest(state_.get()); }

 private:
  std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> state_{XXH3_createState(),
                                                                  XXH3_freeState};
};

// Throws Damaged if the file is missing or has another size.
Fd open_with_size(const fs::path& path, uint64_t bytes);

}  // namespace sgang::checkpoint
