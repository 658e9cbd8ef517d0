#include "engine/pretrained/settings_file.h"

#include "base/decoder.h"
#include "base/error.h"
#include "base/text.h"

namespace sgang::engine {

SettingsFile::SettingsFile(fs::path path) : path_(std::move(path)) {
  // A link that leads nowhere, as in a copy of the hub's cache, is a file that cannot be read.
  if (!fs::exists(fs::symlink_status(path_))) return;
  constexpr size_t largest = size_t{64} << 20;
  std::string bytes;
  try {
    bytes = read_file(path_, largest + 1);
  } catch (const Error& error) {
    throw InputError("{}", error.what());
  }
  if (bytes.size() > largest)
    throw InputError("{} is larger than the limit of 64 MiB", path_.native());
  root_ = read_json(decode_text(std::move(bytes), path_), path_);
  if (root_.kind != JsonNode::Kind::object) refuse(root_, "it must hold a JSON object");
}

std::optional<bool> SettingsFile::flag(const JsonNode& object, std::string_view key) const {
  const JsonNode* const value = object.find(key);
  if (value == nullptr) return std::nullopt;
  if (value->kind != JsonNode::Kind::boolean) refuse(*value, value->key + " must be true or false");
  return value->text == "true";
}

std::optional<double> SettingsFile::real(const JsonNode& object, std::string_view key) const {
  const JsonNode* const value = object.find(key);
  if (value == nullptr) return std::nullopt;
  if (value->kind != JsonNode::Kind::number) refuse(*value, value->key + " must be a number");
  return to_number<double>(value->text).value_or(0);
}

uint64_t SettingsFile::whole(const JsonNode& value, uint64_t least, uint64_t most) const {
  const auto number = to_number<uint64_t>(value.text);
  if (value.kind != JsonNode::Kind::number || !number || *number < least || *number > most) {
    refuse(value, fmt::format("{} must be a whole number from {} to {}, not {}", value.key, least,
                              most, quote(value.text)));
  }
  return *number;
}

void SettingsFile::require(const JsonNode& object, std::string_view key,
                           std::string_view only) const {
  const JsonNode* const value = object.find(key);
  if (value == nullptr || value->text == only) return;
  refuse(*value, fmt::format("{} is {}, and the engine's bert has only {}", key, quote(value->text),
                             quote(only)));
}

void SettingsFile::refuse(const JsonNode& node, std::string_view cause) const {
  const JsonNode::Place place = node.key_place.line != 0 ? node.key_place : node.place;
  throw InputError("{}:{}:{}: {}", path_.native(), place.line, place.column, cause);
}

}  // namespace sgang::engine
