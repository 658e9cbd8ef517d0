#include "launcher/spec/overrides.h"

#include <algorithm>

#include "base/text.h"

namespace sgang::spec {
namespace {

using yaml::Node;
using Kind = Node::Kind;

void relocate(Node& node, const yaml::Location& where) {
  node.location = node.key_location = where;
  for (Node& child : node.children) relocate(child, where);
}

// Only a list, a map or a quoted string is read as YAML, so that other text stays as typed.
Node read_value(const std::string& text, const yaml::Location& where) {
  Node value;
  if (text.find_first_of("[{\"'") == 0) {
    value = yaml::parse(text, where.text());
  } else if (text != "null") {
    if (!is_utf8(text)) where.refuse("the value is not UTF-8");
    value = {.kind = Kind::scalar, .text = text};
  }
  relocate(value, where);
  return value;
}

Node& entry(Node& map, const std::string& key, const yaml::Location& where) {
  if (map.kind == Kind::scalar && map.key == "optimizer") {
    map.children = {{Kind::scalar, map.location, map.text, {}, "type", map.key_location}};
  } else if (map.kind != Kind::map) {
    map.children.clear();
  }
  map.kind = Kind::map;
  const auto it = std::ranges::find(map.children, key, &Node::key);
  if (it != map.children.end()) return *it;
  return map.children.emplace_back(Node{.location = where, .key = key, .key_location = where});
}

// A flag wins over the file, where the file says the same thing another way.
void drop_superseded(Node& section, const std::string& key) {
  const auto drop = [&](std::string_view name) {
    std::erase_if(section.children, [&](const Node& child) {
      return child.key == name && child.key_location.line != 0;
    });
  };
  if (key == "steps") drop("epochs");
  if (key == "epochs") drop("steps");
  if (key == "replicas") {
    drop("nodes");
    drop("per_node");
  } else if (section.find("nodes") != nullptr && section.find("per_node") != nullptr &&
             (key == "nodes" || key == "per_node")) {
    drop("replicas");
  }
}

}  // namespace

void apply_overrides(Node& root, const std::vector<std::string>& overrides) {
  for (const std::string& assignment : overrides) {
    const size_t equals = assignment.find('=');
    const std::string key(trim(std::string_view(assignment).substr(0, equals)));
    const yaml::Location where{std::make_shared<const std::string>("--set " + key)};
    const std::vector<std::string> path = split(key, '.');
    if (equals == std::string::npos || std::ranges::count(path, "") > 0 ||
        path.size() > yaml::deepest_nesting) {
      where.refuse("expected KEY=VALUE, such as train.epochs=5");
    }
    if (root.kind != Kind::map) return;
    Node* section = &root;
    for (size_t i = 0; i + 1 < path.size(); ++i) section = &entry(*section, path[i], where);
    Node& slot = entry(*section, path.back(), where);
    slot = read_value(assignment.substr(equals + 1), where);
    slot.key = path.back();
    if (path.front() != "env" && path.front() != "slurm") drop_superseded(*section, path.back());
  }
}

}  // namespace sgang::spec
