#include "launcher/spec/deepspeed_file.h"

#include <algorithm>

#include "base/text.h"
#include "launcher/yaml/source_text.h"

namespace sgang::spec {
namespace {

// DeepSpeed's parser allows comments. They become spaces, so that lines and columns stay.
std::string without_comments(std::string text) {
  for (size_t at = 0; at < text.size(); ++at) {
    if (text[at] == '"') {
      for (++at; at < text.size() && text[at] != '"' && text[at] != '\n'; ++at) {
        if (text[at] == '\\') ++at;
      }
      continue;
    }
    size_t end = at;
    if (text[at] == '#' || text.compare(at, 2, "//") == 0) {
      end = std::min(text.find('\n', at), text.size());
    } else if (text.compare(at, 2, "/*") == 0) {
      end = text.find("*/", at + 2);
      if (end == std::string::npos) break;
      end += 2;
    }
    if (end == at) continue;
    for (; at < end; ++at) {
      if (text[at] != '\n') text[at] = ' ';
    }
    --at;
  }
  return text;
}

}  // namespace

DeepSpeedFile::DeepSpeedFile(const std::string& path, const yaml::Location& named_at) {
  std::string text;
  try {
    text = read_file(path, yaml::largest_file + 1);
  } catch (const Error& error) {
    named_at.refuse("{}", error.what());
  }
  const yaml::Location start{std::make_shared<const std::string>(path), 1, 1};
  if (text.size() <= yaml::largest_file) text = without_comments(yaml::normalize(text, start));
  root_ = yaml::parse(text, path);
  if (root_.kind != yaml::Node::Kind::map) start.refuse("a DeepSpeed config must be a JSON object");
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

void DeepSpeedFile::warn_of_the_rest(JobFile& file) const { warn_inside(Field(root_, ""), file); }

void DeepSpeedFile::warn_inside(const Field& section, JobFile& file) const {
  const std::string prefix = section.path().empty() ? "" : section.path() + ".";
  std::vector<std::string> missing;
  for (const std::string& path : asked_) {
    if (!path.starts_with(prefix) || path.find('.', prefix.size()) != std::string::npos) continue;
    const std::string name = path.substr(prefix.size());
    if (section.node().find(name) == nullptr) missing.push_back(name);
  }
  for (const Field& field : section.entries()) {
    const yaml::Node& node = field.node();
    if (asked_.contains(field.path()) && node.key.find('.') == std::string::npos) {
      if (field.is(yaml::Node::Kind::map)) warn_inside(field, file);
      continue;
    }
    const auto meant = nearest(node.key, missing);
    file.warn(node.key_location, fmt::format("{} is not honoured{}", quote(field.path()),
                                             meant ? "; did you mean " + quote(*meant) + "?" : ""));
  }
}

}  // namespace sgang::spec
