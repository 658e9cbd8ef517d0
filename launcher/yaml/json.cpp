#include "launcher/yaml/json.h"

#include <map>

#include "base/json_file.h"
#include "base/text.h"
#include "launcher/yaml/source_text.h"

namespace sgang::yaml {
namespace {

Node::Kind kind_for(JsonNode::Kind kind) {
  if (kind == JsonNode::Kind::null) return Node::Kind::null;
  if (kind == JsonNode::Kind::array) return Node::Kind::list;
  return kind == JsonNode::Kind::object ? Node::Kind::map : Node::Kind::scalar;
}

Node converted(const JsonNode& json, const Location& file, size_t& values) {
  Node node{.kind = kind_for(json.kind),
            .location = {file.source, json.place.line, json.place.column},
            .key = json.key};
  if (node.kind == Node::Kind::scalar) node.text = json.text;
  if (json.key_place.line != 0) {
    node.key_location = {file.source, json.key_place.line, json.key_place.column};
    ++values;
  }
  if (++values > most_values) node.location.refuse("more than the limit of {} values", most_values);
  if ((node.key + node.text).find('\0') != std::string::npos) {
    node.location.refuse("text cannot hold a NUL");
  }
  std::map<std::string_view, size_t> places;
  for (const JsonNode& member : json.children) {
    Node child = converted(member, file, values);
    if (node.kind == Node::Kind::map) {
      const auto [first, added] = places.emplace(member.key, node.children.size());
      if (!added) {
        require_repetition(node.children[first->second], child);
        continue;
      }
    }
    node.children.push_back(std::move(child));
  }
  return node;
}

}  // namespace

Node tree_of_json(std::string text, const Location& file) {
  size_t values = 0;
  return converted(read_json(std::move(text), *file.source, deepest_nesting), file, values);
}

Node parse_json_file(std::string_view bytes, const std::string& source) {
  const Location file{std::make_shared<const std::string>(source), 1, 1};
  return tree_of_json(normalize(bytes, file), file);
}

}  // namespace sgang::yaml
