#include "launcher/spec/shell_words.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "launcher/spec/expand.h"

namespace sgang::spec {
namespace {

constexpr std::string_view command_ends = ";&|()\n";
constexpr std::string_view word_ends = ";&|()\n \t<>";

// The length of the $(...), ${...} or `...` that starts the text, or 0.
size_t expansion_length(std::string_view text) {
  if (text.starts_with('`')) return std::min(text.find('`', 1), text.size() - 1) + 1;
  if (!text.starts_with("$(") && !text.starts_with("${")) return 0;
  const char open = text[1];
  const char close = open == '(' ? ')' : '}';
  size_t at = 1;
  for (int depth = 0; at < text.size(); ++at) {
    depth += static_cast<int>(text[at] == open) - static_cast<int>(text[at] == close);
    if (depth == 0) return at + 1;
  }
  return at;
}

std::string take_word(std::string_view& text) {
  std::string word;
  for (char open = 0; !text.empty();) {
    const char c = text[0];
    size_t length = 1;
    if (open == 0 && word_ends.find(c) != std::string::npos) break;
    if (c == open || (open == 0 && (c == '\'' || c == '"'))) {
      open = open == 0 ? c : '\0';
    } else if (open != '\'' && c == '\\' && text.size() > 1) {
      if (text[1] != '\n') word += text[1];
      length = 2;
    } else {
      if (open != '\'') length = std::max<size_t>(expansion_length(text), 1);
      word += text.substr(0, length);
    }
    text.remove_prefix(length);
  }
  return word;
}

// From the end of the line before it to the end of its last line.
void skip_document(std::string_view& text, const std::string& delimiter) {
  for (bool last = false; !last && !text.empty();) {
    const size_t end = std::min(text.find('\n', 1), text.size());
    last = trim(text.substr(0, end)) == delimiter;
    text.remove_prefix(end);
  }
}

void drop_patterns(std::vector<SimpleCommand>& commands, std::string_view script) {
  for (bool more = true; more && commands.size() > 1; commands.pop_back()) {
    more = trim(script.substr(0, commands.back().offset)).ends_with('|');
  }
}

bool comes_before_program(const std::string& word) {
  const auto keywords = {"exec", "time", "env", "nohup", "if", "then", "else", "do", "{", "!"};
  const size_t equals = word.find('=');
  return std::ranges::count(keywords, word) > 0 ||
         (equals != std::string::npos && is_variable_name(word.substr(0, equals)));
}

}  // namespace

bool is_plain_word(std::string_view text) {
  return !text.empty() && std::ranges::all_of(text, [](unsigned char c) {
    return std::isalnum(c) != 0 ||
           std::string_view("%+,-./:=@_").find(static_cast<char>(c)) != std::string::npos;
  });
}

std::string quote_for_bash(std::string_view text) {
  return is_plain_word(text) ? std::string(text) : "'" + join(split(text, '\''), "'\\''") + "'";
}

std::vector<SimpleCommand> simple_commands(std::string_view script) {
  std::vector<SimpleCommand> commands(1);
  bool redirected = false;
  std::vector<std::string> delimiters;  // of the here-documents that follow this line
  int depth = 0;
  for (std::string_view rest = script; !rest.empty();) {
    const size_t offset = script.size() - rest.size();
    if (rest.starts_with("\\\n")) {
      rest.remove_prefix(2);
    } else if (rest.starts_with("<<") && !rest.starts_with("<<<") && depth < 2) {
      rest.remove_prefix(std::min(rest.find_first_not_of("<- \t"), rest.size()));
      delimiters.push_back(take_word(rest));
    } else if (rest[0] == '\n' && !delimiters.empty()) {
      for (const std::string& delimiter : std::exchange(delimiters, {}))
        skip_document(rest, delimiter);
    } else if (rest[0] == '#') {
      rest.remove_prefix(std::min(rest.find('\n'), rest.size()));
    } else if (rest[0] == '<' || rest[0] == '>') {
      rest.remove_prefix(rest.starts_with("<<<") ? 3 : rest.substr(1).starts_with('&') ? 2 : 1);
      redirected = true;
    } else if (word_ends.find(rest[0]) != std::string::npos) {
      // A parenthesis that closes nothing ends a pattern of `case`.
      if (rest[0] == ')' && depth == 0) drop_patterns(commands, script);
      depth =
          std::max(depth + static_cast<int>(rest[0] == '(') - static_cast<int>(rest[0] == ')'), 0);
      if (command_ends.find(rest[0]) != std::string::npos) commands.emplace_back();
      rest.remove_prefix(1);
    } else {
      std::string word = take_word(rest);
      SimpleCommand& command = commands.back();
      const bool descriptor = rest.find_first_of("<>") == 0 && to_number<int>(word);
      if (std::exchange(redirected, false) || descriptor) continue;
      if (command.words.empty() && comes_before_program(word)) continue;
      if (command.words.empty()) command.offset = offset;
      command.words.push_back(std::move(word));
    }
  }
  std::erase_if(commands, [](const SimpleCommand& command) { return command.words.empty(); });
  return commands;
}

}  // namespace sgang::spec
