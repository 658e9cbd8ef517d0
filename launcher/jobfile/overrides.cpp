#include "launcher/jobfile/overrides.h"

#include <algorithm>

#include "base/text.h"
#include "launcher/job/units.h"

namespace sgang::spec {
namespace {

using yaml::Node;
using Kind = Node::Kind;

void relocate(Node& node, const yaml::Location& where) {
  // The column, which no message shows without a line, still tells how a list was spaced.
  const int column = node.location.column;
  node.location = node.key_location = where;
  node.location.column = column;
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
    const auto number = [&](const char* name) {
      const Node* const node = section.find(name);
      return node != nullptr ? parse_whole(node->text).value_or(0) : 0;
    };
    if (number("per_node") != 0 && number("replicas") % number("per_node") != 0) drop("per_node");
  } else if (section.find("nodes") != nullptr && section.find("per_node") != nullptr &&
             (key == "nodes" || key == "per_node")) {
    drop("replicas");
  }
}

// It would otherwise add a role.
void refuse_mistyped_role(const Node& root, const std::vector<std::string>& path,
                          const yaml::Location& where) {
  const Node* const roles = root.find("roles");
  if (path.size() < 3 || path[0] != "roles" || roles == nullptr) return;
  std::vector<std::string> names;
  for (const Node& role : roles->children) names.push_back(role.key);
  if (const auto name = nearest(path[1], names); name && name != path[1]) {
    where.refuse("there is no role {}; did you mean \"{}\"?", quote(path[1]), *name);
  }
}

}  // namespace

void spell_out(Node& section) {
  const bool has_type = section.key == "optimizer" || section.key == "schedule";
  if (section.kind != Kind::scalar || (!has_type && section.key != "loss_scale")) return;
  const auto add = [&](const char* key, const std::string& text) {
    section.children.push_back(
        {Kind::scalar, section.location, text, {}, key, section.key_location});
  };
  section.kind = Kind::map;
  if (has_type) {
    add("type", section.text);
  } else if (lower(section.text) != "dynamic") {
    add("dynamic", "false");
    add("initial", section.text);
  }
}

Node& entry(Node& map, const std::string& key, const yaml::Location& where) {
  spell_out(map);
  if (map.kind != Kind::map) map.children.clear();
  map.kind = Kind::map;
  const auto it = std::ranges::find(map.children, key, &Node::key);
  if (it != map.children.end()) return *it;
  return map.children.emplace_back(Node{.location = where, .key = key, .key_location = where});
}

std::string option_name(std::string key) {
  if (key.starts_with("--")) return key.substr(2);
  std::ranges::replace(key, '_', '-');
  return key;
}

void apply_flags(Node& root, const std::vector<Flag>& flags) {
  if (root.kind != Kind::map) return;
  for (auto [option, path, value, is_yaml] : flags) {
    const yaml::Location where{std::make_shared<const std::string>(option)};
    if (!is_utf8(value)) where.refuse("the value is not UTF-8");
    Node* section = &root;
    for (size_t i = 0; i + 1 < path.size(); ++i) {
      if (path[i] == "*") {
        if (section->children.size() > 1) where.refuse("the job has several roles; use --set");
        path[i] = section->children.empty() ? "worker" : section->children[0].key;
      }
      section = &entry(*section, path[i], where);
    }
    std::erase_if(section->children, [key = option_name(path.back())](const Node& child) {
      return option_name(child.key) == key;
    });
    Node& slot = entry(*section, path.back(), where);
    slot.kind = Kind::scalar;
    slot.text = value;
    if (is_yaml) (slot = read_value(value, where)).key = path.back();
    if (path.front() == "roles") drop_superseded(*section, path.back());
  }
}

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
    refuse_mistyped_role(root, path, where);
    Node* section = &root;
    for (size_t i = 0; i + 1 < path.size(); ++i) section = &entry(*section, path[i], where);
    Node& slot = entry(*section, path.back(), where);
    // As in a file, no value means the default. But a variable can be empty.
    const std::string text = assignment.substr(equals + 1);
    slot = read_value(text.empty() && path.front() != "env" ? "null" : text, where);
    slot.key = path.back();
    if (path.front() != "env" && path.front() != "slurm") drop_superseded(*section, path.back());
  }
}

}  // namespace sgang::spec
