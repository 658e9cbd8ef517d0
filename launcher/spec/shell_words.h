#pragma once

// Enough of bash's grammar to quote a word, and to see which programs a line starts.

#include <string>
#include <string_view>
#include <vector>

namespace sgang::spec {

// Whether it means itself to bash, and in an #SBATCH line.
bool is_plain_word(std::string_view text);
std::string quote_for_bash(std::string_view text);

struct SimpleCommand {
  size_t offset = 0;  // of the program's name, past any assignments and keywords
  // Without their quotes and redirections. Expansions stay as they are written.
  std::vector<std::string> words;
};

// Not those in a here-document or a command substitution.
std::vector<SimpleCommand> simple_commands(std::string_view script);

}  // namespace sgang::spec
