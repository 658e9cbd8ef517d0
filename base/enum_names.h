#pragma once

// Enums that are spelled as words in files, in messages and in JSON.

#include <fmt/format.h>

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace sgang {

// An enum for which SGANG_ENUM_NAMES has been given.
template <typename Enum>
concept NamedEnum = std::is_enum_v<Enum> && requires(Enum value) { spellings_of(value); };

template <NamedEnum Enum>
constexpr std::string_view enum_name(Enum value) {
  return spellings_of(value).at(static_cast<size_t>(value));
}

// The names to offer a user. An empty name, which stands for "not given", is left out.
template <NamedEnum Enum>
std::vector<std::string> enum_names() {
  std::vector<std::string> names;
  for (const std::string_view name : spellings_of(Enum{})) {
    if (!name.empty()) names.emplace_back(name);
  }
  return names;
}

template <NamedEnum Enum>
std::optional<Enum> find_enum(std::string_view name) {
  const auto names = spellings_of(Enum{});
  for (size_t i = 0; i < names.size(); ++i) {
    if (names[i] == name) return static_cast<Enum>(i);
  }
  return std::nullopt;
}

// For a name that sgang wrote or has checked. Throws Error for any other.
template <NamedEnum Enum>
Enum parse_enum(std::string_view name) {
  if (const auto value = find_enum<Enum>(name)) return *value;
  std::string known;
  for (const std::string& one : enum_names<Enum>()) known += (known.empty() ? "" : ", ") + one;
  throw Error("\"{}\" is not one of: {}", name, known);
}

}  // namespace sgang

template <sgang::NamedEnum Enum>
struct fmt::formatter<Enum> : fmt::formatter<fmt::string_view> {
  auto format(Enum value, fmt::format_context& context) const {
    return fmt::formatter<fmt::string_view>::format(sgang::enum_name(value), context);
  }
};

// Goes in the enum's namespace, with a name for each enumerator, in their order. JSON holds the
// name, so a name must never change once it has been stored.
#define SGANG_ENUM_NAMES(Enum, ...)                                                            \
  constexpr auto spellings_of(Enum) { return std::to_array<std::string_view>({__VA_ARGS__}); } \
  template <typename AnyJson>                                                                  \
  void to_json(AnyJson& json, Enum value) {                                                    \
    json = ::sgang::enum_name(value);                                                          \
  }                                                                                            \
  template <typename AnyJson>                                                                  \
  void from_json(const AnyJson& json, std::type_identity_t<Enum>& value) {                     \
    value = ::sgang::parse_enum<Enum>(json.template get<std::string>());                       \
  }
