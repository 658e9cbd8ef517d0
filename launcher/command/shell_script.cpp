#include "launcher/command/shell_script.h"

#include <algorithm>

#include "launcher/job/expand.h"

namespace sgang::spec {
namespace {

constexpr int deepest_compound = 64;

bool comes_before_program(const ShellWord& word) {
  std::string_view name = std::string_view(word.text).substr(0, word.text.find('='));
  if (name.size() == word.text.size()) return is_one_of("exec env nohup time", name);
  if (name.ends_with('+')) name.remove_suffix(1);
  return is_variable_name(name.substr(0, name.find('[')));
}

// It never fails: what it does not expect it passes over, and notes that.
class ScriptParser {
 public:
  explicit ScriptParser(ShellTokens read)
      : tokens_(std::move(read.tokens)), understood_(read.complete) {}

  ShellScript parse() {
    std::vector<Pipeline> body;
    for (list(body); !done(); list(body)) pass_over();
    return {std::move(body), understood_};
  }

 private:
  using Kind = ShellCommand::Kind;
  using Next = Pipeline::Next;

  bool done() const { return at_ == tokens_.size(); }
  bool sees(ShellToken::Kind kind) const { return !done() && tokens_[at_].kind == kind; }
  // One of these operators or keywords.
  bool sees(std::string_view names) const {
    return !done() && tokens_[at_].word.is_unquoted() && is_one_of(names, tokens_[at_].word.text);
  }
  bool skip(std::string_view names) {
    const bool found = sees(names);
    if (found) ++at_;
    return found;
  }
  void skip_line_ends() {
    while (sees("\n")) ++at_;
  }
  void expect(std::string_view names) { understood_ &= skip(names); }
  void pass_over() {
    understood_ = false;
    ++at_;
  }
  size_t last_end() const { return tokens_[at_ - 1].word.end; }
  bool at_list_end() const {
    return done() || sees(") } then elif else fi do done esac ;; ;& ;;&");
  }

  void list(std::vector<Pipeline>& into, bool tested = false) {
    for (skip_line_ends(); !at_list_end(); skip_line_ends()) {
      Pipeline pipeline{.tested = tested};
      while (sees("! time")) {
        pipeline.tested |= sees("!");
        ++at_;
        skip("-p");
      }
      commands(pipeline);
      pipeline.next = sees("&&")   ? Next::on_success
                      : sees("||") ? Next::on_failure
                      : sees("&")  ? Next::background
                                   : Next::sequence;
      if (skip("&& || & ; \n")) {
        pipeline.separator_end = last_end();
      } else if (!at_list_end()) {
        understood_ = false;
      }
      if (!pipeline.commands.empty()) into.push_back(std::move(pipeline));
    }
  }

  void commands(Pipeline& pipeline) {
    for (bool more = true; more;) {
      const size_t start = at_;
      ShellCommand one = at_list_end() ? ShellCommand() : command();
      if (at_ > start) {
        pipeline.commands.push_back(std::move(one));
      } else {
        understood_ = false;
      }
      more = skip("| |&");
      if (more) skip_line_ends();
    }
  }

  ShellCommand command() {
    ShellCommand result{.kind = Kind::compound, .offset = tokens_[at_].word.offset};
    const size_t start = at_;
    if (++depth_ > deepest_compound) {
      pass_over();
    } else if (!compound(result) && !function(result)) {
      simple(result);
    }
    --depth_;
    while (redirection(result)) result.end = last_end();
    if (at_ > start) result.end = last_end();
    return result;
  }

  bool compound(ShellCommand& into) {
    if (sees("( {")) {
      if (sees("(")) into.kind = Kind::subshell;
      ++at_;
      list(into.body);
      expect(into.kind == Kind::subshell ? ")" : "}");
    } else if (sees("if")) {
      while (skip("if elif")) {
        list(into.body, true);
        expect("then");
        list(into.body);
      }
      if (skip("else")) list(into.body);
      expect("fi");
    } else if (sees("while until for select")) {
      loop(into);
    } else if (skip("case")) {
      cases(into);
    } else {
      return false;
    }
    return true;
  }

  void loop(ShellCommand& into) {
    if (skip("while until")) {
      list(into.body, true);
    } else {
      ++at_;
      while (sees(ShellToken::Kind::word) && !sees("do")) into.words.push_back(tokens_[at_++].word);
      skip(";");
      skip_line_ends();
    }
    expect("do");
    list(into.body);
    expect("done");
  }

  void cases(ShellCommand& into) {
    if (sees(ShellToken::Kind::word)) into.words.push_back(tokens_[at_++].word);
    skip_line_ends();
    expect("in");
    for (skip_line_ends(); !done() && !sees("esac"); skip_line_ends()) {
      while (!done() && !skip(")")) ++at_;
      list(into.body);
      if (!skip(";; ;& ;;&")) break;
    }
    expect("esac");
  }

  bool function(ShellCommand& into) {
    const auto is = [&](size_t ahead, std::string_view text) {
      return at_ + ahead < tokens_.size() && tokens_[at_ + ahead].word.text == text &&
             tokens_[at_ + ahead].kind == ShellToken::Kind::control;
    };
    if (!skip("function") && !(is(1, "(") && is(2, ")"))) return false;
    into.kind = Kind::function;
    if (!done()) into.words.push_back(tokens_[at_++].word);
    if (is(0, "(") && is(1, ")")) at_ += 2;
    skip_line_ends();
    if (!done()) into.body.emplace_back().commands.push_back(command());
    return true;
  }

  void simple(ShellCommand& into) {
    into.kind = Kind::simple;
    // Between these, the operators are a test's own.
    if (sees("[[")) {
      while (!done() && !sees("]]")) into.words.push_back(tokens_[at_++].word);
    }
    while (redirection(into) || sees(ShellToken::Kind::word)) {
      if (!sees(ShellToken::Kind::word)) continue;
      const ShellWord& word = tokens_[at_++].word;
      (into.words.empty() && comes_before_program(word) ? into.prefix : into.words).push_back(word);
    }
  }

  bool redirection(ShellCommand& into) {
    if (!sees(ShellToken::Kind::redirection)) return false;
    const std::string& how = tokens_[at_++].word.text;
    if (sees(ShellToken::Kind::word)) {
      into.redirections.push_back({how, tokens_[at_++].word});
    } else {
      understood_ = false;
    }
    return true;
  }

  std::vector<ShellToken> tokens_;
  bool understood_;
  size_t at_ = 0;
  int depth_ = 0;
};

}  // namespace

std::string_view ShellCommand::program() const {
  if (kind != Kind::simple || words.empty()) return {};
  return words[0].text.starts_with("((") ? "((" : program_name(words[0].text);
}

std::vector<std::string> ShellCommand::texts() const {
  std::vector<std::string> all;
  all.reserve(words.size());
  for (const ShellWord& word : words) all.push_back(word.text);
  return all;
}

bool ShellCommand::has_word(std::string_view names) const {
  return std::ranges::any_of(words, [&](const auto& word) { return is_one_of(names, word.text); });
}

ShellScript parse_script(std::string_view script) {
  return ScriptParser(shell_tokens(script)).parse();
}

void for_each_command(const std::vector<Pipeline>& body,
                      const std::function<void(const ShellCommand&, const Pipeline&)>& visit) {
  for (const Pipeline& pipeline : body) {
    for (const ShellCommand& command : pipeline.commands) {
      visit(command, pipeline);
      for_each_command(command.body, visit);
    }
  }
}

bool starts_branch(std::string_view script, const Pipeline& before, const Pipeline& next) {
  return std::ranges::any_of(
      shell_tokens(script.substr(before.end(), next.offset() - before.end())).tokens,
      [](const ShellToken& token) { return is_one_of("else elif ;;", token.word.text); });
}

std::vector<SimpleCommand> simple_commands(std::string_view script) {
  std::vector<SimpleCommand> commands;
  for_each_command(parse_script(script).body, [&](const ShellCommand& command, const Pipeline&) {
    if (!command.program().empty()) commands.push_back({command.words[0].offset, command.texts()});
  });
  return commands;
}

bool is_builtin(std::string_view program) {
  return is_one_of(
      ". : (( [ [[ alias break cd command continue declare dirs disown echo eval exit export false "
      "getopts hash jobs kill let local mapfile popd printf pushd pwd read readarray readonly "
      "return set shift shopt source test trap true type typeset ulimit umask unalias unset wait",
      program);
}

std::optional<ShellCall> find_shell_call(const std::vector<std::string>& words) {
  const auto shell = std::ranges::find_if(
      words, [](const std::string& word) { return is_one_of("sh bash dash", program_name(word)); });
  const auto first = static_cast<size_t>(shell - words.begin());
  bool takes_script = false;
  for (size_t at = first + 1; at < words.size(); ++at) {
    const std::string& word = words[at];
    if (words[at - 1] == "--" || word.size() < 2 || (word[0] != '-' && word[0] != '+')) {
      return takes_script ? std::optional(ShellCall{first, at}) : std::nullopt;
    }
    if (word[1] == '-') continue;
    takes_script |= word.find('c') != std::string::npos;
    // As in `-eo pipefail`.
    if (word.find_first_of("oO") != std::string::npos) ++at;
  }
  return std::nullopt;
}

}  // namespace sgang::spec
