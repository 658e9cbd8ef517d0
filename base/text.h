#pragma once

#include <charconv>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace sgang {

std::string_view trim(std::string_view text);
std::string lower(std::string_view text);
std::vector<std::string> split(std::string_view text, char separator);
std::string join(const std::vector<std::string>& parts, std::string_view separator);

// The whole of `text` as a decimal number.
template <typename Number>
std::optional<Number> to_number(std::string_view text) {
  Number value{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end()) return std::nullopt;
  return value;
}

// In double quotes for a message: control characters escaped, and a long text cut short.
std::string quote(std::string_view text);
// "1 rank", "2 ranks".
std::string counted(size_t count, std::string_view noun);

// The candidate that `typed` is most likely a misspelling of, if any is close.
std::optional<std::string> nearest(std::string_view typed, const std::vector<std::string>& names);
// `did you mean "x"?`, or `expected one of: ...` when no name is close.
std::string suggest(std::string_view typed, const std::vector<std::string>& names);

bool is_utf8(std::string_view text);
// From the kernel's generator, so fit for secrets.
std::string random_hex(size_t bytes);
std::string to_hex(std::string_view bytes);
std::optional<std::string> from_hex(std::string_view hex);

// The value of an environment variable. An empty one counts as unset.
std::optional<std::string> get_env(const char* name);
// Writes one line to standard error in one piece, so that ranks' lines do not interleave.
void log_line(std::string_view line);

}  // namespace sgang
