#pragma once

// bash's words: how to quote one, and how a script falls into them.

#include <string>
#include <string_view>
#include <vector>

#include "launcher/job/word_list.h"

namespace sgang::spec {

// Linux starts no program with a longer argument or variable.
inline constexpr size_t longest_argument = (size_t{128} << 10) - 1;

// Whether the text needs no quotes, either in bash or in an #SBATCH line.
bool is_plain_word(std::string_view text);
std::string quote_for_bash(std::string_view text);

// "/usr/bin/tee" gives "tee".
std::string_view program_name(std::string_view word);

struct ShellWord {
  size_t offset = 0;  // in the script
  size_t end = 0;
  // Without its quotes. Expansions stay as they are written.
  std::string text;
  // The start and the length in `text` of each $VAR, ${...}, $(...), `...` and <(...).
  std::vector<std::pair<size_t, size_t>> expansions;

  bool is_unquoted() const { return text.size() == end - offset; }
  std::vector<std::string_view> expansion_texts() const;
};

// The script inside $(...), `...`, <(...) or >(...). Empty for any other expansion.
std::string_view substituted_script(std::string_view expansion);

struct ShellToken {
  enum class Kind : uint8_t { word, control, redirection };

  Kind kind = Kind::word;
  ShellWord word;  // an operator's text is without its descriptor
};

struct ShellTokens {
  std::vector<ShellToken> tokens;  // without comments and here-documents
  bool complete = true;            // false if a quote or an expansion is never closed
};
ShellTokens shell_tokens(std::string_view script);

}  // namespace sgang::spec
