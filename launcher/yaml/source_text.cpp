#include "launcher/yaml/source_text.h"

#include <iconv.h>

#include <algorithm>

#include "base/text.h"

namespace sgang::yaml {
namespace {

Location at(const Location& file, std::string_view text, size_t offset) {
  const std::string_view before = text.substr(0, offset);
  return {file.source, static_cast<int>(std::ranges::count(before, '\n')) + 1,
          static_cast<int>(offset - (before.rfind('\n') + 1)) + 1};
}

// Without a byte order mark, UTF-16 shows in the zero byte of its first character.
const char* utf16_kind(std::string_view bytes) {
  if (bytes.size() < 2 || (bytes[0] == '\0' && bytes[1] == '\0')) return nullptr;
  if (bytes.starts_with("\xFF\xFE") || bytes[1] == '\0') return "UTF-16LE";
  if (bytes.starts_with("\xFE\xFF") || bytes[0] == '\0') return "UTF-16BE";
  return nullptr;
}

std::string to_utf8(std::string_view bytes, const Location& file) {
  std::string input(bytes);
  const char* const kind = utf16_kind(bytes);
  if (kind == nullptr) return input;
  std::string output(2 * input.size(), '\0');
  char* from = input.data();
  char* to = output.data();
  size_t from_left = input.size();
  size_t to_left = output.size();
  iconv_t converter = ::iconv_open("UTF-8", kind);
  if (reinterpret_cast<intptr_t>(converter) != -1) {
    ::iconv(converter, &from, &from_left, &to, &to_left);
    ::iconv_close(converter);
  }
  output.resize(output.size() - to_left);
  if (from_left != 0) at(file, output, output.size()).refuse("this is not text; save it as UTF-8");
  return output;
}

// JSON writes a character past U+FFFF as two \u escapes. YAML wants one \U.
std::string join_surrogates(std::string_view text) {
  const auto escape_at = [&](size_t i) {
    const auto bytes = i + 6 <= text.size() && text.substr(i, 2) == "\\u"
                           ? from_hex(text.substr(i + 2, 4))
                           : std::nullopt;
    return bytes ? static_cast<uint8_t>((*bytes)[0]) << 8 | static_cast<uint8_t>((*bytes)[1]) : 0;
  };
  std::string result;
  for (size_t i = 0; i < text.size();) {
    const int high = escape_at(i) - 0xD800;
    const int low = escape_at(i + 6) - 0xDC00;
    if (high >= 0 && high < 0x400 && low >= 0 && low < 0x400) {
      result += fmt::format("\\U{:08X}", 0x10000 + (high << 10 | low));
      i += 12;
    } else {
      const size_t length = text[i] == '\\' ? 2 : 1;
      result += text.substr(i, length);
      i += length;
    }
  }
  return result;
}

}  // namespace

std::string normalize(std::string_view bytes, const Location& file) {
  const std::string decoded = to_utf8(bytes, file);
  std::string_view rest = decoded;
  while (rest.starts_with("\xEF\xBB\xBF")) rest.remove_prefix(3);
  // DOS tools end a file with Ctrl-Z.
  if (rest.ends_with('\x1A')) rest.remove_suffix(1);

  std::string text;
  for (size_t i = 0; i < rest.size(); ++i) {
    const char c = rest[i];
    if (c == '\r') {
      if (i + 1 == rest.size() || (rest[i + 1] != '\n' && rest[i + 1] != '\r')) text += '\n';
    } else if (static_cast<uint8_t>(c) < 0x20 && c != '\n' && c != '\t') {
      at(file, text, text.size())
          .refuse("control character 0x{:02x}; is this a text file?", static_cast<int>(c));
    } else {
      text += c;
    }
  }
  return trim(text).starts_with('{') ? join_surrogates(text) : text;
}

void refuse_slips(std::string_view text, int last_line, const Location& file) {
  const bool json = trim(text).starts_with('{');
  int number = 0;
  for (const std::string& line : split(text, '\n')) {
    if (++number > last_line) return;
    const std::string_view content = trim(line);
    if (content.empty() || content.starts_with('#')) continue;
    const size_t indent = line.find_first_not_of(' ');
    const Location where{file.source, number, static_cast<int>(indent) + 1};
    if (line[indent] == '\t' && !json) where.refuse("a tab indents this line; YAML needs spaces");
    if (content.starts_with("\u00A0") || content.starts_with("\u3000")) {
      where.refuse("a no-break or wide space indents this line; use plain spaces");
    }
    if (content.starts_with("//")) where.refuse("a comment starts with #, not with //");
    if (content.starts_with("<<<<<<<")) where.refuse("a merge conflict is left in the file");
    if (content.starts_with("```")) where.refuse("a Markdown fence is left in the file");
    const size_t colon = content.find(':');
    if (content.find("\uFF1A") < colon) where.refuse("a full-width colon; use a plain \":\"");
    const bool simple_key =
        lower(content).find_first_not_of("abcdefghijklmnopqrstuvwxyz_-") == colon;
    if (!json && colon != std::string::npos && simple_key && colon + 1 < content.size() &&
        std::string_view(" \t/").find(content[colon + 1]) == std::string::npos) {
      if (content.substr(colon + 1).starts_with("\u00A0")) {
        where.refuse("a no-break space follows {}; use a plain one",
                     quote(content.substr(0, colon + 1)));
      }
      where.refuse("a space is missing after {}", quote(content.substr(0, colon + 1)));
    }
  }
}

void refuse_open_quote(std::string_view text, size_t offset, const Location& where) {
  if (offset >= text.size() || (text[offset] != '"' && text[offset] != '\'')) return;
  const char mark = text[offset];
  for (size_t i = offset + 1; i < text.size(); ++i) {
    const bool escape = mark == '"' ? text[i] == '\\' : text.substr(i, 2) == "''";
    if (escape) {
      ++i;
    } else if (text[i] == mark) {
      return;
    }
  }
  where.refuse("this quote is never closed");
}

}  // namespace sgang::yaml
