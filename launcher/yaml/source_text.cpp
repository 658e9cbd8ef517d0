#include "launcher/yaml/source_text.h"

#include <algorithm>

#include "base/decoder.h"
#include "base/text.h"

namespace sgang::yaml {
namespace {

Location at(const Location& file, std::string_view text, size_t offset) {
  const std::string_view before = text.substr(0, offset);
  return {file.source, static_cast<int>(std::ranges::count(before, '\n')) + 1,
          static_cast<int>(offset - (before.rfind('\n') + 1)) + 1};
}

bool is_digit(char c) { return c >= '0' && c <= '9'; }

}  // namespace

std::string normalize(std::string_view bytes, const Location& file) {
  if (bytes.size() > largest_file) {
    file.refuse("the file is larger than the limit of {} KiB", largest_file >> 10);
  }
  const std::string decoded = decode_text(std::string(bytes), *file.source);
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
  return text;
}

void refuse_typos(std::string_view text, int last_line, const Location& file) {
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

void refuse_cut_number(std::string_view text, size_t offset, bool is_key, const Location& where) {
  if (offset < 2 || offset >= text.size() || !is_digit(text[offset]) || text[offset - 1] != ',' ||
      !is_digit(text[offset - 2])) {
    return;
  }
  constexpr std::string_view digits = "0123456789";
  const size_t start = text.find_last_not_of(digits, offset - 2) + 1;
  const size_t end = std::min(text.find_first_not_of(digits, offset), text.size());
  const bool others_spaced =
      text.substr(0, start).ends_with(", ") || text.substr(end).starts_with(", ");
  const bool cut = is_key ? !text.substr(end).starts_with(':')
                          : (end - offset > 1 && text[offset] == '0') ||
                                (end - offset == 3 && offset - 1 - start <= 3 && others_spaced);
  if (!cut) return;
  where.refuse(
      "the comma in {} ends one value and starts another; write a number without it, or put a "
      "space after it",
      quote(text.substr(start, end - start)));
}

void require_repetition(const Node& first, const Node& again) {
  // Kubernetes lets it pass, and with the same text nothing is lost.
  const bool scalars = first.kind == Node::Kind::scalar && again.kind == Node::Kind::scalar;
  if (scalars && first.text == again.text) return;
  again.key_location.refuse("duplicate key {}; it is first given on line {}", quote(again.key),
                            first.key_location.line);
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
