#pragma once

// As much of fmt as the check needs where that is not installed: {} with whatever is inside
// ignored.

#include <sstream>
#include <string>
#include <string_view>

namespace fmt {

template <typename... Args>
using format_string = std::string_view;

template <typename... Args>
std::string format(std::string_view text, const Args&... args) {
  std::ostringstream out;
  [[maybe_unused]] const auto put = [&](const auto& value) {
    out << text.substr(0, text.find('{'));
    if constexpr (requires { spellings_of(value); }) {
      out << spellings_of(value).at(static_cast<size_t>(value));
    } else {
      out << value;
    }
    text.remove_prefix(text.find('}') + 1);
  };
  (put(args), ...);
  out << text;
  return out.str();
}

}  // namespace fmt
