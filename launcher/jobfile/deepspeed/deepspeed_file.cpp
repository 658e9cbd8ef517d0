#include "launcher/jobfile/deepspeed/deepspeed_file.h"

#include <algorithm>

#include "base/text.h"
#include "launcher/jobfile/deepspeed/deepspeed_keys.h"
#include "launcher/yaml/json.h"

namespace sgang::spec {

DeepSpeedFile::DeepSpeedFile(const std::string& path, const yaml::Location& named_at) {
  std::string text;
  try {
    text = read_file(path, yaml::largest_file + 1);
  } catch (const Error& error) {
    named_at.refuse("{}", error.what());
  }
  root_ = yaml::parse_json_file(text, path);
  if (root_.kind != yaml::Node::Kind::map) {
    root_.location.refuse("a DeepSpeed config must be a JSON object");
  }
}

bool DeepSpeedFile::is_auto(const Field& field) {
  return field.is(yaml::Node::Kind::scalar) && lower(trim(field.text())) == "auto";
}

std::optional<Field> DeepSpeedFile::find(const std::string& key) {
  Field field(root_, "");
  for (const std::string& name : split(key, '.')) {
    if (is_auto(field)) return field;
    if (!field.is(yaml::Node::Kind::map)) field.expected("a JSON object");
    const std::string path = field.path().empty() ? name : field.path() + "." + name;
    asked_.insert(path);
    const yaml::Node* const node = field.node().find(name);
    if (node == nullptr) return std::nullopt;
    field = Field(*node, path);
  }
  return field;
}

std::optional<Field> DeepSpeedFile::value(const std::string& key) {
  auto field = find(key);
  return field && is_auto(*field) ? std::nullopt : field;
}

void DeepSpeedFile::check_the_rest(JobFile& file) const { check_inside(Field(root_, ""), file); }

void DeepSpeedFile::check_inside(const Field& section, JobFile& file) const {
  const std::string prefix = section.path().empty() ? "" : section.path() + ".";
  for (const Field& field : section.entries()) {
    const std::string& key = field.node().key;
    // People put comments in keys that no program reads.
    if (key.find_first_of("_#/$") == 0 || key == "comment") continue;
    if (key.find('.') != std::string::npos) refuse_unknown(field, prefix);
    if (asked_.contains(field.path())) {
      if (field.is(yaml::Node::Kind::map)) check_inside(field, file);
    } else if (only_tunes(field.path())) {
      file.warn(field.node().key_location,
                fmt::format("{} is not used; it tunes only speed, memory or logging",
                            quote(field.path())));
    } else if (!require_neutral(field)) {
      if (!field.is(yaml::Node::Kind::map) || unread_keys_in(field.path() + ".").empty()) {
        refuse_unknown(field, prefix);
      }
      check_inside(field, file);
    }
  }
}

void DeepSpeedFile::refuse_unknown(const Field& field, const std::string& prefix) const {
  const std::string& key = field.node().key;
  std::vector<std::string> names;
  for (const std::string& path : asked_) {
    const size_t start = path.rfind('.') + 1;
    if (path.substr(0, start) == prefix) {
      names.push_back(path.substr(start));
    } else if (path == key || (path.substr(start) == key && prefix.empty())) {
      field.node().key_location.refuse(
          "unknown key {} here; {} belongs {}", quote(key), path.substr(start),
          start == 0 ? "at the top" : "inside " + path.substr(0, start - 1));
    }
  }
  for (std::string& name : unread_keys_in(prefix)) {
    if (std::ranges::count(names, name) == 0) names.push_back(std::move(name));
  }
  field.unknown(names);
}

}  // namespace sgang::spec
