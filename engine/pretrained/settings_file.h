#pragma once

#include <optional>

#include "base/file.h"
#include "base/json_file.h"

namespace sgang::engine {

// One of the JSON files in a Hugging Face folder. One that is not there reads as {}. Refusals name
// the line and column.
class SettingsFile {
 public:
  explicit SettingsFile(fs::path path);

  bool exists() const { return root_.place.line != 0; }
  const fs::path& path() const { return path_; }
  const JsonNode& root() const { return root_; }
  const JsonNode* find(std::string_view key) const { return root_.find(key); }

  // These give nothing for a key that is absent or null.
  std::optional<bool> flag(const JsonNode& object, std::string_view key) const;
  std::optional<double> real(const JsonNode& object, std::string_view key) const;
  uint64_t whole(const JsonNode& value, uint64_t least, uint64_t most) const;
  // Refuses the key unless it is absent, null, or written as `only`.
  void require(const JsonNode& object, std::string_view key, std::string_view only) const;

  [[noreturn]] void refuse(const JsonNode& node, std::string_view cause) const;

 private:
  fs::path path_;
  JsonNode root_;
};

}  // namespace sgang::engine
