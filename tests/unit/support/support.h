#pragma once

#include <random>

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "catch.h"

namespace sgang::test {

using Catch::Contains;

class TemporaryDirectory {
 public:
  TemporaryDirectory() { make_directories(path_); }
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  TemporaryDirectory& operator=(const TemporaryDirectory&) = delete;
  ~TemporaryDirectory() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }
  const fs::path& path() const { return path_; }
  fs::path operator/(const std::string& name) const { return path_ / name; }

 private:
  fs::path path_ = fs::temp_directory_path() / ("sgang-test-" + random_hex(6));
};

// For property tests. A fixed seed makes a failure come back on every run.
class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  size_t below(size_t bound) { return engine_() % bound; }
  int between(int least, int most) { return least + static_cast<int>(below(most - least + 1)); }
  float real() { return static_cast<float>(below(2'000'001)) / 1e6F - 1; }
  template <typename Items>
  auto pick(const Items& items) {
    return *std::next(std::begin(items), static_cast<std::ptrdiff_t>(below(std::size(items))));
  }

  // A few changes, cuts, repeats and insertions of the characters that parsers care about.
  std::string mutate(std::string text) {
    constexpr std::string_view special = "{}[]:,&*<>|\"'#!-?%\\\n\t $019e.";
    for (int edits = between(1, 3); edits > 0 && !text.empty(); --edits) {
      const size_t at = below(text.size());
      switch (below(5)) {
        case 0:
          text[at] = static_cast<char>(below(256));
          break;
        case 1:
          text[at] = pick(special);
          break;
        case 2:
          text.insert(at, 1, pick(special));
          break;
        case 3:
          text.erase(at, below(12));
          break;
        default:
          text.insert(below(text.size()), text.substr(at, below(24)));
      }
    }
    return text;
  }

 private:
  std::mt19937_64 engine_;
};

inline void write_file(const fs::path& path, std::string_view content) {
  replace_file(path, content, Durability::cached);
}

}  // namespace sgang::test
