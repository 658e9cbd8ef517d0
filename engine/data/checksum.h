#pragma once

#include <xxhash.h>

#include <cstdint>
#include <memory>
#include <new>
#include <string_view>

namespace sgang::engine {

// XXH3 of bytes that come in pieces.
class Checksum {
 public:
  explicit Checksum(uint64_t seed = 0) {
    if (!state_) throw std::bad_alloc();
    XXH3_64bits_reset_withSeed(state_.get(), seed);
  }

  void add(const void* bytes, size_t size) { XXH3_64bits_update(state_.get(), bytes, size); }
  // With its length, so that no two lists of texts run together alike.
  void add_text(std::string_view text) {
    const uint64_t size = text.size();
    add(&size, sizeof size);
    add(text.data(), size);
  }
  uint64_t value() const { return XXH3_64bits_digest(state_.get()); }

 private:
  std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> state_{XXH3_createState(),
                                                                  XXH3_freeState};
};

}  // namespace sgang::engine
