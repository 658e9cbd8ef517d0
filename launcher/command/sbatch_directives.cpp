#include "launcher/command/sbatch_directives.h"

#include <cctype>

#include "base/error.h"
#include "base/text.h"
#include "launcher/command/sbatch_options.h"
#include "launcher/job/word_list.h"

namespace sgang::spec {
namespace {

bool is_blank(char c) { return std::isspace(static_cast<unsigned char>(c)) != 0; }

// These are not the shell's rules. A backslash escapes inside either kind of quotes, "#" starts a
// comment in the middle of a word too, and an empty word ends the line.
std::vector<std::string> directive_words(std::string_view text) {
  std::vector<std::string> words;
  for (size_t at = 0;;) {
    while (at < text.size() && is_blank(text[at])) ++at;
    if (text.substr(at).starts_with(':')) throw InputError("a word cannot start with \":\"");
    std::string word;
    char open = '\0';
    for (; at < text.size() && (open != '\0' || (!is_blank(text[at]) && text[at] != '#')); ++at) {
      const char c = text[at];
      if (c == '\\') {
        // A space within a word, as from Slurm 24.05. Earlier ones refuse what follows it.
        const bool escapes = at + 1 < text.size() && (open != '\0' || !is_blank(text[at + 1]) ||
                                                      (text[at + 1] == ' ' && !word.empty()));
        if (escapes) word += text[++at];
      } else if (c == open) {
        open = '\0';
      } else if (open == '\0' && (c == '"' || c == '\'')) {
        open = c;
      } else {
        word += c;
      }
    }
    if (open != '\0') throw InputError("the quote {} is never closed", open);
    if (word.empty()) return words;
    words.push_back(std::move(word));
  }
}

// The words of all of a component's lines make one command line, so a value may be on the next.
class DirectiveReader {
 public:
  Directives read(std::string_view script) {
    bool at_top = true;
    for (const std::string& line : split(script, '\n')) {
      ++line_;
      const std::string_view text = trim(line);
      const bool is_directive = line.starts_with("#SBATCH") || line.starts_with("#SLURM");
      if (is_directive && at_top) {
        take(std::string_view(line).substr(line.starts_with("#SBATCH") ? 7 : 6));
      } else if (text.starts_with("#SBATCH")) {
        result_.ignored.push_back({line_, at_top ? "sbatch ignores a directive that is indented"
                                                 : "sbatch ignores a directive after the first "
                                                   "command"});
      } else if (!text.empty() && !text.starts_with('#')) {
        at_top = false;
      }
    }
    end_component();
    return std::move(result_);
  }

 private:
  void take(std::string_view text) {
    try {
      for (std::string& word : directive_words(text)) {
        if (is_one_of("hetjob packjob", lower(word))) {
          end_component();
          result_.components.emplace_back();
          const std::string rest = lower(trim(text.substr(0, text.find('#'))));
          if (!rest.ends_with(lower(word))) {
            result_.ignored.push_back({line_, "sbatch ignores what follows hetjob on its line"});
          }
          return;
        }
        words_.push_back(std::move(word));
        lines_.push_back(line_);
      }
    } catch (const InputError& error) {
      result_.errors.push_back({line_, error.what()});
    }
  }

  bool sees_option(size_t at) const { return words_[at].size() > 1 && words_[at][0] == '-'; }

  void end_component() {
    for (size_t at = 0; at < words_.size();) {
      const int line = lines_[at];
      try {
        if (!sees_option(at)) throw InputError("{} is not an option", quote(words_[at++]));
        const bool is_long = words_[at].starts_with("--");
        for (SlurmOption& option : read_sbatch_option(words_, at)) {
          // Only the site's plugin knows if its option takes a value. If not, the word is an error.
          if (is_long && !option.value && is_site_option(option.name) && at < words_.size() &&
              !sees_option(at)) {
            option.value = words_[at++];
          }
          result_.components.back().push_back({std::move(option), line});
        }
      } catch (const InputError& error) {
        result_.errors.push_back({line, error.what()});
      }
    }
    words_.clear();
    lines_.clear();
  }

  Directives result_;
  int line_ = 0;
  std::vector<std::string> words_;
  std::vector<int> lines_;  // of each word
};

}  // namespace

Directives read_directives(std::string_view script) { return DirectiveReader().read(script); }

}  // namespace sgang::spec
