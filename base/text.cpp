#include "base/text.h"

#include <sodium/utils.h>
#include <sys/random.h>
#include <utf8.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <numeric>

#include "base/error.h"
#include "base/file.h"

namespace sgang {
namespace {

// Insertions, deletions, changes and swaps of neighbours each cost one. It gives up, and returns
// `enough`, once the distance cannot be less.
size_t edit_distance(std::string_view a, std::string_view b, size_t enough) {
  while (!a.empty() && !b.empty() && a.front() == b.front()) {
    a.remove_prefix(1);
    b.remove_prefix(1);
  }
  std::vector<size_t> older(b.size() + 1);
  std::vector<size_t> above(b.size() + 1);
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (size_t i = 1; i <= a.size(); ++i) {
    older.swap(above);
    above.swap(row);
    row[0] = i;
    for (size_t j = 1; j <= b.size(); ++j) {
      row[j] =
          std::min({above[j] + 1, row[j - 1] + 1, above[j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        row[j] = std::min(row[j], older[j - 2] + 1);
      }
    }
    if (std::ranges::min(row) >= enough) return enough;
  }
  return row.back();
}

bool continues_character(char byte) { return (static_cast<uint8_t>(byte) & 0xC0) == 0x80; }

}  // namespace

std::string_view trim(std::string_view text) {
  constexpr std::string_view space = " \t\r\n";
  const size_t first = text.find_first_not_of(space);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(space) - first + 1);
}

std::string lower(std::string_view text) {
  std::string result(text);
  for (char& c : result) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return result;
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts;
  for (;;) {
    const size_t end = text.find(separator);
    parts.emplace_back(text.substr(0, end));
    if (end == std::string_view::npos) return parts;
    text.remove_prefix(end + 1);
  }
}

std::string join(const std::vector<std::string>& parts, std::string_view separator) {
  std::string result;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (i > 0) result += separator;
    result += parts[i];
  }
  return result;
}

std::string quote(std::string_view text) {
  constexpr size_t longest = 80;
  std::string result = "\"";
  for (const char c : text) {
    if (result.size() > longest && !continues_character(c)) return result + "...\"";
    if (c == '\n') {
      result += "\\n";
    } else if (static_cast<uint8_t>(c) < 0x20 || c == 0x7F) {
      result += fmt::format("\\x{:02x}", static_cast<int>(c));
    } else {
      result += c;
    }
  }
  return result + '"';
}

std::string counted(size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::optional<std::string> nearest(std::string_view typed, const std::vector<std::string>& names) {
  constexpr size_t longest = 100;
  if (typed.size() > longest) return std::nullopt;
  const std::string wanted = lower(typed);
  std::optional<std::string> best;
  size_t best_distance = std::max<size_t>(1, (wanted.size() + 1) / 3) + 1;
  for (const std::string& name : names) {
    // The distance is at least the difference in length.
    if (std::max(name.size(), wanted.size()) - std::min(name.size(), wanted.size()) >=
        best_distance) {
      continue;
    }
    if (const size_t distance = edit_distance(wanted, lower(name), best_distance);
        distance < best_distance) {
      best = name;
      best_distance = distance;
    }
  }
  if (best || wanted.size() < 3) return best;
  // "batch_size" for "batch", "mem" for "memory".
  const auto related = std::ranges::find_if(names, [&](const std::string& name) {
    return (name.size() >= 3 && wanted.find(name) != std::string::npos) || name.starts_with(wanted);
  });
  return related == names.end() ? std::nullopt : std::optional(*related);
}

std::string suggest(std::string_view typed, const std::vector<std::string>& names) {
  if (const auto name = nearest(typed, names)) return fmt::format("did you mean {}?", quote(*name));
  constexpr size_t longest = 2000;
  std::string listed;
  for (size_t i = 0; i < names.size(); ++i) {
    if (listed.size() + names[i].size() > longest) {
      return i == 0 ? "no name is like it"
                    : fmt::format("expected one of: {}, and {} more", listed, names.size() - i);
    }
    listed += (i == 0 ? "" : ", ") + names[i];
  }
  return "expected one of: " + listed;
}

bool is_utf8(std::string_view text) { return utf8::is_valid(text.begin(), text.end()); }

std::string random_hex(size_t bytes) {
  std::string raw(bytes, '\0');
  if (::getentropy(raw.data(), raw.size()) != 0) throw_errno("cannot get random bytes");
  return to_hex(raw);
}

std::string to_hex(std::string_view bytes) {
  std::string hex(2 * bytes.size(), '\0');
  ::sodium_bin2hex(hex.data(), hex.size() + 1, reinterpret_cast<const uint8_t*>(bytes.data()),
                   bytes.size());
  return hex;
}

std::optional<std::string> from_hex(std::string_view hex) {
  std::string bytes(hex.size() / 2, '\0');
  if (!hex.empty() && ::sodium_hex2bin(reinterpret_cast<uint8_t*>(bytes.data()), bytes.size(),
                                       hex.data(), hex.size(), nullptr, nullptr, nullptr) != 0) {
    return std::nullopt;
  }
  return bytes;
}

std::optional<std::string> get_env(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

void log_line(std::string_view line) { write_fully(STDERR_FILENO, std::string(line) + '\n'); }

}  // namespace sgang
