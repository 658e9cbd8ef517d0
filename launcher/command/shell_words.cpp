#include "launcher/command/shell_words.h"

#include <algorithm>
#include <cctype>
#include <utility>

#include "base/text.h"

namespace sgang::spec {
namespace {

constexpr int deepest_expansion = 32;

bool is_name_character(char c) {
  return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_';
}

class Lexer {
 public:
  explicit Lexer(std::string_view script) : script_(script) {}

  ShellTokens read() {
    std::vector<ShellToken> tokens = commands(false);
    return {std::move(tokens), complete_};
  }

 private:
  using Kind = ShellToken::Kind;

  bool done() const { return at_ >= script_.size(); }
  bool sees(std::string_view text) const { return script_.substr(at_).starts_with(text); }
  void advance(size_t count) { at_ = std::min(at_ + count, script_.size()); }
  void give_up() {
    complete_ = false;
    at_ = script_.size();
  }

  // Up to the end, or with `nested` past the ")" that closes a substitution.
  std::vector<ShellToken> commands(bool nested) {
    std::vector<ShellToken> tokens;
    std::vector<std::string> delimiters;  // of the here-documents that follow this line
    int parentheses = 0;
    int cases = 0;  // each pattern of a `case` ends with a ")" that closes nothing
    while (skip_blanks()) {
      const ShellToken* const before = tokens.empty() ? nullptr : &tokens.back();
      ShellToken token = next();
      const std::string& text = token.word.text;
      if (token.kind == Kind::control) {
        if (text == ")" && nested && parentheses == 0 && cases == 0) return tokens;
        if (text == "(") ++parentheses;
        if (text == ")" && parentheses > 0) --parentheses;
        if (text == "\n") skip_documents(std::exchange(delimiters, {}));
      } else if (before == nullptr || before->kind == Kind::control ||
                 is_one_of("then do else {", before->word.text)) {
        if (text == "case") ++cases;
        if (text == "esac" && cases > 0) --cases;
      } else if (before->kind == Kind::redirection && is_one_of("<< <<-", before->word.text)) {
        delimiters.push_back(text);
      }
      tokens.push_back(std::move(token));
    }
    if (nested) give_up();
    return tokens;
  }

  // False at the end of the script.
  bool skip_blanks() {
    while (!done()) {
      if (sees("#")) {
        at_ = std::min(script_.find('\n', at_), script_.size());
      } else if (sees(" ") || sees("\t") || sees("\\\n")) {
        advance(sees("\\") ? 2 : 1);
      } else {
        return true;
      }
    }
    return false;
  }

  void skip_documents(const std::vector<std::string>& delimiters) {
    for (const std::string& delimiter : delimiters) {
      for (bool last = false; !last;) {
        if (done()) return give_up();
        const size_t end = std::min(script_.find('\n', at_), script_.size());
        std::string_view line = script_.substr(at_, end - at_);
        line.remove_prefix(std::min(line.find_first_not_of('\t'), line.size()));
        last = line == delimiter;
        advance(end + 1 - at_);
      }
    }
  }

  ShellToken next() {
    const size_t start = at_;
    if (sees("((") && skip_arithmetic()) {
      return {Kind::word, {start, at_, std::string(script_.substr(start, at_ - start))}};
    }
    at_ = std::min(script_.find_first_not_of("0123456789", at_), script_.size());
    if (!sees("<(") && !sees(">(")) {
      for (const char* text : {"<<<", "<<-", "<<", "<&", "<>", "<", ">>", ">&", ">|", ">"}) {
        if (sees(text)) return take(Kind::redirection, start, text);
      }
    }
    at_ = start;
    for (const char* text : {"&>>", "&>"}) {
      if (sees(text)) return take(Kind::redirection, start, text);
    }
    for (const char* text : {";;&", ";;", ";&", ";", "&&", "&", "||", "|&", "|", "(", ")", "\n"}) {
      if (sees(text)) return take(Kind::control, start, text);
    }
    return {Kind::word, word()};
  }

  ShellToken take(Kind kind, size_t start, std::string_view text) {
    advance(text.size());
    return {kind, {start, at_, std::string(text)}};
  }

  // From "((" past its "))". False for two subshells, of which one starts the other.
  bool skip_arithmetic() {
    if (at_ < no_arithmetic_before_) return false;
    size_t end = at_ + 2;
    for (int depth = 1; end < script_.size() && depth > 0; ++end) {
      depth += static_cast<int>(script_[end] == '(') - static_cast<int>(script_[end] == ')');
    }
    if (end < script_.size() && script_[end] == ')') {
      at_ = end + 1;
      return true;
    }
    no_arithmetic_before_ = end;
    return false;
  }

  ShellWord word() {
    ShellWord result{.offset = at_};
    while (!done()) {
      // An array, as in A=(1 2), or a pattern of extglob.
      const bool list = sees("(") && at_ > result.offset &&
                        std::string_view("=@+*?!").find(script_[at_ - 1]) != std::string::npos;
      if (list || sees("<(") || sees(">(")) {
        const size_t start = at_;
        advance(list ? 1 : 2);
        skip_substitution();
        add_expansion(start, result);
      } else if (std::string_view(";&|()\n \t<>").find(script_[at_]) != std::string::npos) {
        break;
      } else {
        piece(result, false);
      }
    }
    result.end = at_;
    return result;
  }

  // One character, escape, quotation or expansion.
  void piece(ShellWord& into, bool in_quotes) {
    const size_t start = at_;
    if (sees("\\") && at_ + 1 < script_.size()) {
      const char c = script_[at_ + 1];
      if (in_quotes && std::string_view("$`\"\\\n").find(c) == std::string::npos) into.text += '\\';
      if (c != '\n') into.text += c;
      advance(2);
    } else if (!in_quotes && sees("'")) {
      const size_t end = script_.find('\'', at_ + 1);
      if (end == std::string::npos) return give_up();
      into.text += script_.substr(at_ + 1, end - at_ - 1);
      at_ = end + 1;
    } else if (!in_quotes && sees("\"")) {
      advance(1);
      while (!done() && !sees("\"")) piece(into, true);
      done() ? give_up() : advance(1);
    } else if (skip_expansion(in_quotes)) {
      add_expansion(start, into);
    } else {
      into.text += script_[at_++];
    }
  }

  void add_expansion(size_t start, ShellWord& into) const {
    into.expansions.emplace_back(into.text.size(), at_ - start);
    into.text += script_.substr(start, at_ - start);
  }

  bool skip_expansion(bool in_quotes) {
    const char after_dollar = sees("$") && at_ + 1 < script_.size() ? script_[at_ + 1] : ' ';
    if (sees("`") || (!in_quotes && sees("$'"))) {
      const char close = sees("`") ? '`' : '\'';
      advance(close == '`' ? 1 : 2);
      while (!done() && script_[at_] != close) advance(sees("\\") ? 2 : 1);
      done() ? give_up() : advance(1);
    } else if (sees("$(")) {
      advance(1);
      if (sees("((") && skip_arithmetic()) return true;
      advance(1);
      skip_substitution();
    } else if (sees("${")) {
      skip_braces();
    } else if (is_name_character(after_dollar)) {
      advance(1);
      while (!done() && is_name_character(script_[at_])) advance(1);
    } else if (std::string_view("?!$#@*-").find(after_dollar) != std::string::npos) {
      advance(2);
    } else {
      return false;
    }
    return true;
  }

  void skip_substitution() {
    if (++depth_ > deepest_expansion) give_up();
    commands(true);
    --depth_;
  }

  void skip_braces() {
    advance(2);
    if (++depth_ > deepest_expansion) give_up();
    for (ShellWord unused; !done() && !sees("}");) piece(unused, false);
    done() ? give_up() : advance(1);
    --depth_;
  }

  std::string_view script_;
  size_t at_ = 0;
  size_t no_arithmetic_before_ = 0;
  int depth_ = 0;
  bool complete_ = true;
};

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

std::string_view program_name(std::string_view word) { return word.substr(word.rfind('/') + 1); }

std::vector<std::string_view> ShellWord::expansion_texts() const {
  std::vector<std::string_view> texts;
  texts.reserve(expansions.size());
  for (const auto& [start, length] : expansions) {
    texts.push_back(std::string_view(text).substr(start, length));
  }
  return texts;
}

std::string_view substituted_script(std::string_view expansion) {
  if (expansion.size() < 3 || expansion.starts_with("$((")) return {};
  if (expansion.starts_with('`')) return expansion.substr(1, expansion.size() - 2);
  const bool substitutes = expansion[1] == '(' && !expansion.starts_with('(');
  return substitutes ? expansion.substr(2, expansion.size() - 3) : std::string_view();
}

ShellTokens shell_tokens(std::string_view script) { return Lexer(script).read(); }

}  // namespace sgang::spec
