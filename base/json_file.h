#pragma once

// JSON that people write, where a message must be able to name the place of any key or value.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace sgang {

struct JsonNode {
  enum class Kind : uint8_t { null, boolean, number, string, array, object };
  struct Place {
    int line = 0;
    int column = 0;
  };

  Kind kind = Kind::null;
  Place place;
  std::string text;  // a string's content, or else the word or number as it is written
  std::vector<JsonNode> children;
  // Of a member of an object.
  std::string key;
  Place key_place;

  // The last member of that name, unless it is absent or null.
  const JsonNode* find(std::string_view name) const;
};

bool is_json(std::string_view text);

// `text` is UTF-8. Like DeepSpeed and many editors, it allows comments and a comma after the last
// item. Throws InputError, as "source:line:column: cause".
JsonNode read_json(std::string text, const std::string& source, size_t deepest = 64);

}  // namespace sgang
