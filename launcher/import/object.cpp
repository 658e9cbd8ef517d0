#include "launcher/import/object.h"

#include <algorithm>

#include "base/text.h"

namespace sgang::import {
namespace {

// As `kubectl get -o yaml` and Helm's charts leave many.
bool says_nothing(const Node& node) { return node.text.empty() && node.children.empty(); }

std::string path_below(const std::string& parent, std::string_view key) {
  return fmt::format("{}{}{}", parent, parent.empty() ? "" : ".", key);
}

}  // namespace

std::string folded(std::string_view name) {
  std::string text = lower(name);
  std::erase_if(text, [](char c) { return c == '_' || c == '-'; });
  return text;
}

void warn_ignored(Warnings& warnings, const Field& field, std::string_view why) {
  warnings.add(field.node().key_location, fmt::format("{} is ignored: {}", field.node().key, why));
}

Object::Object(Field field, Warnings& warnings) : field_(std::move(field)), warnings_(&warnings) {
  if (!field_.is(Node::Kind::map) && !field_.is(Node::Kind::null)) {
    // Not Field::expected, which shows the value: it may be a secret.
    where().refuse("{} must be a map of keys and values", path().empty() ? "a manifest" : path());
  }
}

const Location& Object::where() const {
  const Node& node = field_.node();
  return node.key_location.source ? node.key_location : node.location;
}

std::optional<Field> Object::take(std::string_view key) {
  asked_.emplace_back(key);
  const Node* found = nullptr;
  for (const Node& child : field_.node().children) {
    if (folded(child.key) != folded(key)) continue;
    if (found != nullptr) child.key_location.refuse("{} repeats {}", child.key, found->key);
    taken_.push_back(found = &child);
  }
  if (found == nullptr || found->kind == Node::Kind::null) return std::nullopt;
  return Field(*found, path_below(path(), found->key));
}

Field Object::require(std::string_view key) {
  if (auto field = take(key)) return *field;
  for (const Field& entry : field_.entries()) {
    if (!entry.is(Node::Kind::null) && std::ranges::count(taken_, &entry.node()) == 0 &&
        nearest(entry.node().key, {std::string(key)})) {
      entry.unknown({std::string(key)});
    }
  }
  where().refuse("{} needs {}", path().empty() ? "the manifest" : path(), key);
}

std::string Object::text(std::string_view key, std::string_view fallback) {
  const auto field = take(key);
  return field ? field->text() : std::string(fallback);
}

bool Object::is_true(std::string_view key) {
  const auto field = take(key);
  return field && field->boolean();
}

Object Object::object(std::string_view key) {
  static const Node absent;
  return {take(key).value_or(Field(absent, path_below(path(), key))), *warnings_};
}

std::vector<Field> Object::list(std::string_view key) {
  const auto field = take(key);
  if (field && !field->is(Node::Kind::list)) field->expected("a list");
  return field ? field->items() : std::vector<Field>();
}

std::vector<Object> Object::objects(std::string_view key) {
  std::vector<Object> result;
  for (Field& item : list(key)) result.emplace_back(std::move(item), *warnings_);
  return result;
}

std::vector<Field> Object::entries(std::string_view key) { return object(key).field_.entries(); }

void Object::finish(std::initializer_list<Unread> rules) const {
  for (const Field& entry : field_.entries()) {
    const Node& node = entry.node();
    if (std::ranges::count(taken_, &node) > 0) continue;
    const auto* const rule = std::ranges::find_if(
        rules, [&](const Unread& one) { return is_one_of(folded(one.names), folded(node.key)); });
    if (rule == rules.end()) {
      Words names = asked_;
      for (const Unread& one : rules)
        std::ranges::copy(split(one.names, ' '), back_inserter(names));
      entry.unknown(names);
    }
    if (says_nothing(node)) continue;
    if (rule->action == Unread::Action::warn) {
      warn_ignored(*warnings_, entry, rule->why);
    } else if (node.text != "false") {
      node.key_location.refuse("{} cannot be honoured: {}", node.key, rule->why);
    }
  }
}

}  // namespace sgang::import
