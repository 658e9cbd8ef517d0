#include "launcher/import/sbatch/script.h"

#include <algorithm>
#include <map>

#include "base/text.h"
#include "launcher/job/expand.h"

namespace sgang::import::sbatch {
namespace {

// The parser leaves `time` and "!" out of the pipeline that they stand before.
size_t start_of(std::string_view text, size_t offset) {
  while (true) {
    const std::string_view before = text.substr(0, offset);
    const size_t last = before.find_last_not_of(" \t");
    if (last == text.npos) return offset;
    const size_t first = before.find_last_of(" \t\n;&", last) + 1;
    if (!is_one_of("time -p !", before.substr(first, last + 1 - first))) return offset;
    offset = first;
  }
}

}  // namespace

std::string assigned_name(const ShellWord& word) {
  const size_t equals = word.text.find('=');
  if (equals == std::string::npos) return "";
  std::string name = word.text.substr(0, std::min(equals, word.text.find_first_of("+[")));
  return spec::is_variable_name(name) ? name : "";
}

const ShellCommand* Statement::only() const {
  if (lines.size() > 1 || lines[0].commands.size() > 1 || in_background()) return nullptr;
  const ShellCommand& command = lines[0].commands.front();
  return command.kind == ShellCommand::Kind::simple ? &command : nullptr;
}

bool Statement::calls(std::string_view programs) const {
  bool found = false;
  spec::for_each_command(lines, [&](const ShellCommand& command, const Pipeline&) {
    found |= is_one_of(programs, command.program());
  });
  return found;
}

std::vector<const ShellWord*> Statement::assignments() const {
  const ShellCommand* const command = only();
  if (command == nullptr) return {};
  const bool declares = is_one_of("declare export readonly typeset", command->program());
  if (!declares && !command->words.empty()) return {};
  std::vector<const ShellWord*> words;
  for (const ShellWord& word : declares ? command->words : command->prefix) {
    if (!assigned_name(word).empty()) words.push_back(&word);
  }
  return words;
}

bool Statement::is_inert() const {
  const ShellCommand* const command = only();
  return command != nullptr && command->redirections.empty() &&
         is_one_of("clear date echo hostname printf set sleep", command->program()) &&
         std::ranges::none_of(command->words, [](const ShellWord& word) {
           return std::ranges::any_of(word.expansion_texts(), [](std::string_view text) {
             return !is_one_of("date* hostname*", spec::substituted_script(text)) &&
                    !spec::substituted_script(text).empty();
           });
         });
}

Script::Script(std::string text, const Location& file) : text_(std::move(text)), file_(file) {
  for (size_t at = 0; (at = text_.find('\n', at)) != std::string::npos;) {
    line_starts_.push_back(++at);
  }
  spec::ShellScript parsed = spec::parse_script(text_);
  if (!parsed.understood) {
    const spec::ShellTokens read = spec::shell_tokens(text_);
    if (!read.complete && !read.tokens.empty()) {
      at(read.tokens.back().word.offset)
          .refuse("a quote, a bracket or a here-document is never closed");
    }
    file.refuse("bash cannot read this script; `bash -n` names the line");
  }
  for (Pipeline& line : parsed.body) add(std::move(line));
}

void Script::add(Pipeline line) {
  using Next = Pipeline::Next;
  // What follows on the line of a here-document's "<<" cannot be parted from it.
  const bool continues =
      !statements_.empty() && (line.offset() < statements_.back().end ||
                               statements_.back().lines.back().next == Next::on_success ||
                               statements_.back().lines.back().next == Next::on_failure);
  if (!continues) statements_.push_back({.offset = start_of(text_, line.offset())});
  Statement& statement = statements_.back();
  statement.end =
      std::max(statement.end, line.next == Next::background ? line.separator_end : line.end());
  std::vector<Pipeline> one;
  one.push_back(std::move(line));
  spec::for_each_command(one, [&](const ShellCommand& command, const Pipeline&) {
    for (const auto& [how, target] : command.redirections) {
      if (is_one_of("<< <<-", how))
        statement.end = std::max(statement.end, end_of_document(target));
    }
  });
  statement.lines.push_back(std::move(one.front()));
}

size_t Script::end_of_document(const ShellWord& delimiter) const {
  for (int number = at(delimiter.end).line + 1; number <= lines(); ++number) {
    const std::string_view text = line(number);
    if (text.substr(std::min(text.find_first_not_of('\t'), text.size())) == delimiter.text) {
      return line_starts_[number - 1] + text.size();
    }
  }
  return text_.size();
}

std::string_view Script::line(int number) const {
  const size_t start = line_starts_[number - 1];
  const size_t end = number < lines() ? line_starts_[number] - 1 : text_.size();
  return std::string_view(text_).substr(start, end - start);
}

Location Script::at(size_t offset) const {
  const auto next = std::ranges::upper_bound(line_starts_, offset);
  return {file_.source, static_cast<int>(next - line_starts_.begin()),
          static_cast<int>(offset - *std::prev(next)) + 1};
}

void Script::warn(const Location& where, std::string cause) {
  notes_.push_back({true, where, where.line, std::move(cause)});
}

void Script::warn(const Statement& statement, std::string cause) {
  notes_.push_back({true, at(statement.offset), at(statement.end).line, std::move(cause)});
}

void Script::leave_out(const Location& where, std::string cause) {
  notes_.push_back({false, where, where.line, std::move(cause)});
}

void Script::leave_out(const Statement& statement, std::string cause) {
  notes_.push_back({false, at(statement.offset), at(statement.end).line, std::move(cause)});
}

bool Script::leave_out(const InputError& refusal) {
  std::string_view message = refusal.what();
  if (!message.starts_with(*file_.source + ":")) return false;
  message.remove_prefix(file_.source->size() + 1);
  const auto number = to_number<int>(message.substr(0, message.find(':')));
  leave_out(at_line(std::clamp(number.value_or(1), 1, lines())),
            std::string(message.substr(message.find(' ') + 1)));
  return true;
}

std::vector<Note> Script::notes() const {
  std::multimap<int, const Note*> by_line;
  std::set<std::pair<int, std::string>> seen;
  for (const Note& note : notes_) {
    if (seen.emplace(note.where.line, note.cause).second) by_line.emplace(note.where.line, &note);
  }
  std::vector<Note> sorted;
  for (const auto& [number, note] : by_line) sorted.push_back(*note);
  return sorted;
}

}  // namespace sgang::import::sbatch
