#pragma once

// Random numbers as pure functions of a key, so that no generator's state has to be saved and no
// draw depends on which rank makes it. Checkpoints rely on these staying as they are.

#include <cstdint>
#include <string_view>

namespace sgang::engine {

// SplitMix64's step and finalizer.
constexpr uint64_t scramble(uint64_t x) {
  x += 0x9E3779B97F4A7C15;
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

constexpr uint64_t derive(uint64_t key, uint64_t value) { return scramble(scramble(key) ^ value); }

constexpr uint64_t derive(uint64_t key, std::string_view name) {
  for (const char c : name) key = derive(key, static_cast<unsigned char>(c));
  return key;
}

// In [-1, 1).
constexpr float uniform(uint64_t key, uint64_t index) {
  return static_cast<float>(derive(key, index) >> 40) * 0x1p-23F - 1;
}

}  // namespace sgang::engine
