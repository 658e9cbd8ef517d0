#include "launcher/import/tree.h"

#include <algorithm>

#include "base/text.h"
#include "launcher/job/expand.h"

namespace sgang::import {

Node scalar(const Location& where, std::string text) {
  return {.kind = Node::Kind::scalar, .location = where, .text = std::move(text)};
}

Node literal(const Location& where, std::string_view text) {
  return scalar(where, spec::escape_variables(text));
}

Node list_of(const Location& where, const Words& items) {
  Node list{.kind = Node::Kind::list, .location = where};
  for (const std::string& item : items) list.children.push_back(scalar(where, item));
  return list;
}

Node map_at(const Location& where) { return {.kind = Node::Kind::map, .location = where}; }

Words words_of(const Node& list) {
  Words words;
  for (const Node& item : list.children) words.push_back(item.text);
  return words;
}

const Node* find_path(const Node& map, std::string_view path) {
  const Node* node = &map;
  for (const std::string& key : split(path, '.')) {
    if (node = node->find(key); node == nullptr) break;
  }
  return node;
}

void put_entry(Node& map, const std::string& key, Node value) {
  value.key = key;
  value.key_location = value.location;
  Node& slot = spec::entry(map, key, value.location);
  slot = std::move(value);
}

void put(Node& map, std::string_view path, Node value) {
  const size_t dot = path.find('.');
  const std::string key(path.substr(0, dot));
  if (dot == std::string::npos) return put_entry(map, key, std::move(value));
  Node& section = spec::entry(map, key, value.location);
  put(section, path.substr(dot + 1), std::move(value));
}

void append(Node& map, const std::string& key, Node item) {
  Node& list = spec::entry(map, key, item.location);
  list.kind = Node::Kind::list;
  list.children.push_back(std::move(item));
}

Node remove_entry(Node& map, std::string_view key) {
  const auto found = std::ranges::find(map.children, key, &Node::key);
  if (found == map.children.end()) return {};
  Node value = std::move(*found);
  map.children.erase(found);
  return value;
}

bool same_value(const Node& one, const Node& other) {
  return one.kind == other.kind && one.text == other.text && one.key == other.key &&
         std::ranges::equal(one.children, other.children, same_value);
}

void Warnings::add(const Location& where, std::string_view text) {
  std::string line = fmt::format("{}: warning: {}", where.text(), text);
  // Roles that share an anchor, or a claim, would each give it.
  if (seen_.insert(line).second) lines_.push_back(std::move(line));
}

}  // namespace sgang::import
