#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace sgang::yaml {

struct Location {
  std::shared_ptr<const std::string> source;
  int line = 0;  // from 1; 0 if the source has no lines
  int column = 0;

  // "job.yaml:7:5"
  std::string text() const {
    const std::string name = source ? *source : "job";
    return line == 0 ? name : fmt::format("{}:{}:{}", name, line, column);
  }

  template <typename... Args>
  [[noreturn]] void refuse(fmt::format_string<Args...> cause, Args&&... args) const {
    throw InputError("{}: {}", text(), fmt::format(cause, std::forward<Args>(args)...));
  }
};

// A value with its aliases and merge keys resolved. A scalar is only text: its key decides its
// type.
struct Node {
  enum class Kind : uint8_t { null, scalar, list, map };

  Kind kind = Kind::null;
  Location location;
  std::string text;
  std::vector<Node> children;
  // Of an entry in a map.
  std::string key;
  Location key_location;

  // The entry of a map, unless it is absent or null.
  const Node* find(std::string_view name) const {
    for (const Node& child : children) {
      if (child.key == name && child.kind != Kind::null) return &child;
    }
    return nullptr;
  }
};

inline constexpr size_t largest_file = size_t{256} << 10;
inline constexpr size_t deepest_nesting = 32;
// With every alias replaced by what it stands for.
inline constexpr size_t most_values = 20'000;
inline constexpr size_t most_text = size_t{256} << 10;

// Reads one YAML or JSON document. Throws InputError with the place and the cause.
Node parse(std::string_view bytes, const std::string& source);
// Those that are not empty, or else one that is. The limits hold for them all together.
std::vector<Node> parse_documents(std::string_view bytes, const std::string& source);
Node only_document(std::vector<Node> documents);

// A map, as a document that reads back as the same tree.
std::string write(const Node& map);

}  // namespace sgang::yaml
