#include "launcher/import/sbatch/values.h"

#include <algorithm>

#include "base/text.h"
#include "launcher/import/sbatch/names.h"

namespace sgang::import::sbatch {
namespace {

// A script has no control characters. An unknown expansion is in hex, between two of the first.
constexpr char unknown_mark = '\1';
constexpr char argument_end = '\2';

std::string as_unknown(std::string_view expansion) {
  return unknown_mark + to_hex(expansion) + unknown_mark;
}

}  // namespace

std::vector<Expansion> expansions_of(const Script& script, const ShellWord& word) {
  const std::vector<std::string_view> texts = word.expansion_texts();
  const std::string_view raw = std::string_view(script.text()).substr(0, word.end);
  std::vector<Expansion> found;
  char open = '\0';
  for (size_t at = word.offset; at < word.end && found.size() < texts.size(); ++at) {
    const std::string_view next = texts[found.size()];
    if (open != '\'' && raw.substr(at).starts_with(next)) {
      found.push_back({at, next, open == '"'});
      at += next.size() - 1;
    } else if (open != '\'' && raw[at] == '\\') {
      ++at;
    } else if (raw[at] == open) {
      open = '\0';
    } else if (open == '\0' && (raw[at] == '"' || raw[at] == '\'')) {
      open = raw[at];
    }
  }
  return found;
}

void Values::follow(const Statement& statement) {
  const std::vector<const ShellWord*> certain = statement.assignments();
  for (const ShellWord* word : certain) {
    const std::string name = assigned_name(*word);
    const std::string_view how = std::string_view(word->text).substr(name.size());
    std::string value = assigned(*word);
    if (trim(value).starts_with('-')) dashed_.insert(name);
    const auto before = known_.find(name);
    const bool adds = how.starts_with("+=") && before != known_.end();
    if (adds) value = before->second + value;
    // In one that is no list of words and has no pattern, what was not known may since have
    // changed.
    const bool usable = is_settled(value) || value.find_first_of(" %\2") != std::string::npos ||
                        value.starts_with('-');
    if (usable && (adds || how.starts_with('=')) && value.size() <= budget_) {
      budget_ -= value.size();
      known_[name] = std::move(value);
    } else {
      known_.erase(name);
    }
  }
  if (!certain.empty() || statement.is_inert()) return;
  spec::for_each_command(statement.lines, [&](const ShellCommand& command, const Pipeline&) {
    const bool sets = command.kind == ShellCommand::Kind::compound ||
                      is_one_of("(( declare export let local mapfile read readarray readonly unset",
                                command.program());
    if (!sets && !command.words.empty()) return;
    for (const ShellWord& word : sets ? command.words : command.prefix) {
      const std::string name = assigned_name(word);
      if (!name.empty() && trim(assigned(word)).starts_with('-')) dashed_.insert(name);
      for (const std::string& changed : names_in(name.empty() ? word.text : name).bare) {
        known_.erase(changed);
      }
    }
  });
}

std::string Values::assigned(const ShellWord& word) {
  const size_t start = word.text.find('=') + 1;
  const bool is_array =
      !word.expansions.empty() && word.expansions[0].first == start && word.text[start] == '(';
  if (!is_array) {
    const std::string whole = resolve(word, false);
    return whole.substr(whole.find('=') + 1);
  }
  const size_t first = expansions_of(script_, word)[0].offset + 1;
  std::string items;
  for (auto& [kind, item] : spec::shell_tokens(script_.text(first, word.end - 1)).tokens) {
    if (kind != spec::ShellToken::Kind::word) continue;
    item.offset += first;
    item.end += first;
    items += resolve(item, true) + argument_end;
  }
  return items;
}

Words Values::arguments(const ShellWord& word) {
  if (word.expansions.empty()) return {word.text};
  Words found = split(resolve(word, true), argument_end);
  std::erase(found, "");
  return found;
}

std::string Values::resolve(const ShellWord& word, bool splits) {
  const std::vector<Expansion> expansions = expansions_of(script_, word);
  std::string result;
  size_t copied = 0;
  for (size_t i = 0; i < expansions.size(); ++i) {
    const auto [start, length] = word.expansions[i];
    std::string value = value_of(expansions[i].text).value_or(as_unknown(expansions[i].text));
    if (splits && !expansions[i].quoted) {
      std::ranges::replace_if(
          value, [](char c) { return c == ' ' || c == '\t' || c == '\n'; }, argument_end);
    }
    result.append(word.text, copied, start - copied).append(value);
    copied = start + length;
  }
  return result.append(word.text, copied);
}

std::optional<std::string> Values::value_of(std::string_view expansion) {
  if (expansion.starts_with("$((")) {
    const auto number = compute(expansion.substr(3, expansion.size() - 5));
    return number ? std::optional(std::to_string(*number)) : std::nullopt;
  }
  if (!expansion.starts_with('$')) return std::nullopt;
  std::string_view name = expansion.substr(1);
  if (name.starts_with('{')) name = name.substr(1, name.size() - 2);
  const bool all_items = name.ends_with("[@]");
  const bool has_default = name.find(":-") != name.npos;
  const auto known =
      known_.find(std::string(name.substr(0, all_items ? name.size() - 3 : name.find(":-"))));
  if (known == known_.end() || known->second.size() > budget_) return std::nullopt;
  const std::string& value = known->second;
  budget_ -= value.size();
  if (has_default && value.empty()) return std::nullopt;
  return all_items ? value : value.substr(0, value.find(argument_end));
}

// Sums of products, with no brackets.
std::optional<int64_t> Values::compute(std::string_view sum) const {
  constexpr int64_t largest = 1'000'000'000;
  int64_t total = 0;
  for (const std::string& term : split(sum, '+')) {
    int64_t product = 1;
    char operation = '*';
    for (std::string_view rest = term;;) {
      const size_t end = rest.find_first_of("*/");
      std::string operand(trim(rest.substr(0, end)));
      std::erase_if(operand, [](char c) { return c == '$' || c == '{' || c == '}'; });
      const auto known = known_.find(operand);
      const auto number = to_number<int>(known != known_.end() ? known->second : operand);
      if (!number || *number <= 0) return std::nullopt;
      product = operation == '*' ? product * *number : product / *number;
      if (product > largest) return std::nullopt;
      if (end == rest.npos) break;
      operation = rest[end];
      rest.remove_prefix(end + 1);
    }
    total += product;
  }
  return total;
}

bool is_settled(std::string_view argument) { return argument.find(unknown_mark) == argument.npos; }

Words pieces_of(std::string_view argument) {
  Words pieces = split(argument, unknown_mark);
  for (size_t i = 1; i < pieces.size(); i += 2) pieces[i] = from_hex(pieces[i]).value_or("");
  return pieces;
}

std::string as_shell_word(std::string_view argument) {
  const Words pieces = pieces_of(argument);
  std::string word;
  for (size_t i = 0; i < pieces.size(); ++i) {
    if (i % 2 == 1) {
      word += '"' + pieces[i] + '"';
    } else if (!pieces[i].empty() || pieces.size() == 1) {
      word += spec::quote_for_bash(pieces[i]);
    }
  }
  return word;
}

}  // namespace sgang::import::sbatch
