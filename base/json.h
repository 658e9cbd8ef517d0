#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

namespace sgang {

// Keeps keys in the order written, which is the order people read them in.
using Json = nlohmann::ordered_json;

// Throws Error for text that is not JSON, or that nests deeply enough to threaten the stack.
Json parse_json(std::string_view text);
// Bytes that are not UTF-8, as in a program's last lines, become U+FFFD instead of an exception.
std::string dump_json(const Json& value, int indent = -1);

}  // namespace sgang

template <typename T>
struct nlohmann::adl_serializer<std::optional<T>> {
  static void to_json(sgang::Json& json, const std::optional<T>& value) {
    json = value ? sgang::Json(*value) : sgang::Json(nullptr);
  }
  static void from_json(const sgang::Json& json, std::optional<T>& value) {
    value = json.is_null() ? std::nullopt : std::optional<T>(json.get<T>());
  }
};

// Defines to_json and from_json for the named fields. A field that is absent keeps its default, so
// that a later release can add one and still read what an earlier release stored.
#define SGANG_JSON_READ(field) \
  if (json.contains(#field)) json.at(#field).get_to(value.field);
#define SGANG_JSON_WRITE(field) json[#field] = value.field;
#define SGANG_JSON_FIELDS(Type, ...)                                               \
  [[maybe_unused]] static void to_json(::sgang::Json& json, const Type& value) {   \
    NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(SGANG_JSON_WRITE, __VA_ARGS__))       \
  }                                                                                \
  [[maybe_unused]] static void from_json(const ::sgang::Json& json, Type& value) { \
    NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(SGANG_JSON_READ, __VA_ARGS__))        \
  }
