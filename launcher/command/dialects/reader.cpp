#include "launcher/command/dialects/reader.h"

#include <algorithm>

#include "base/text.h"

namespace sgang::spec {
namespace {

// The usual names of the options that `typed` may mean, each with the number of its values.
std::map<std::string, size_t> options_meant(const OptionSyntax& syntax, std::string_view typed,
                                            bool may_be_cut) {
  std::map<std::string, size_t> begun;
  std::map<std::string, size_t> of_family;
  size_t values = 0;
  for (const std::string_view list : {syntax.flags, syntax.values, syntax.pairs}) {
    for (const std::string& entry : split(list, ' ')) {
      const std::vector<std::string> spellings = split(entry, '|');
      for (const std::string& spelling : spellings) {
        if (spelling == typed) return {{spellings[0], values}};
        if (is_one_of(spelling, typed)) of_family[std::string(typed)] = values;
        if (may_be_cut && spelling.starts_with(typed)) begun[spellings[0]] = values;
      }
    }
    ++values;
  }
  return of_family.empty() ? begun : of_family;
}

}  // namespace

void LauncherReader::read_options(const OptionSyntax& syntax) {
  size_t at = read_run(syntax, launcher.words);
  launcher.target.assign(command_.begin() + static_cast<std::ptrdiff_t>(at), command_.end());
  // A variable in the program's place may hold more options.
  launcher.counts_by_variable |= at < command_.size() && command_[at].starts_with('$') &&
                                 !is_known(command_[at]) &&
                                 command_[at].find('/') == std::string::npos;
  while (syntax.style == OptionSyntax::Style::mpi && at < command_.size()) {
    if (command_[at++] != ":") continue;
    if (launcher.unsupported.empty()) launcher.unsupported = ":";
    launcher.options.push_back({.name = ":", .at = at - 1, .end = at});
    at = read_run(syntax, at);
  }
}

size_t LauncherReader::read_run(const OptionSyntax& syntax, size_t at) {
  while (at < command_.size() && command_[at].size() > 1 && command_[at].starts_with('-')) {
    if (command_[at] == "--") return at + 1;
    at = read_option(syntax, at);
  }
  return at;
}

size_t LauncherReader::read_option(const OptionSyntax& syntax, size_t at) {
  using Style = OptionSyntax::Style;
  const std::string& word = command_[at];
  const size_t equals = word.find('=');
  const bool is_long = word.starts_with("--");
  LauncherOption option{.typed = word.substr(0, equals), .at = at, .end = at + 1};
  if (equals != std::string::npos) option.values.push_back(word.substr(equals + 1));
  option.name = option.typed.substr(is_long ? 2 : 1);
  std::ranges::replace(option.name, '_', '-');

  auto meant = options_meant(syntax, option.name, is_long && syntax.style == Style::argparse);
  if (meant.empty() && !is_long && syntax.style != Style::mpi) {
    // As in -t3.
    meant = options_meant(syntax, word.substr(1, 1), false);
    std::erase_if(meant, [](const auto& entry) { return entry.second != 1; });
    if (!meant.empty()) option.values = {word.substr(2)};
  }
  size_t values = 0;
  if (meant.size() == 1) {
    std::tie(option.name, values) = *meant.begin();
  } else if (!meant.empty()) {
    reject("{}'s option {} could mean --{} or --{}", launcher.name, option.typed,
           meant.begin()->first, meant.rbegin()->first);
  } else {
    // It may be a later release's. Its value is a guess, to find the counts that follow.
    const bool followed = at + 2 < command_.size() && !command_[at + 1].starts_with('-');
    values = followed && command_[at + 2].starts_with('-') && !command_[at + 1].ends_with(".py") &&
             command_[at + 1].find('/') == std::string::npos;
    if (launcher.unsupported.empty()) launcher.unsupported = option.typed;
  }
  while (option.values.size() < values) {
    // As in -genv NAME=VALUE.
    if (option.name == "env" && option.values.size() == 1 &&
        option.values[0].find('=') != std::string::npos) {
      const std::string entry = option.values[0];
      option.values = {entry.substr(0, entry.find('=')), entry.substr(entry.find('=') + 1)};
      break;
    }
    // For argparse, another option is no value.
    if (option.end == command_.size() ||
        (syntax.style != Style::mpi && command_[option.end].starts_with("--") &&
         command_[option.end].find(' ') == std::string::npos)) {
      if (option.end < command_.size())
        reject("{}'s option {} has no value", launcher.name, option.typed);
      break;
    }
    option.values.push_back(command_[option.end++]);
  }
  return launcher.options.emplace_back(std::move(option)).end;
}

bool LauncherReader::is_known(std::string_view text) const {
  return setting.expanded || text.find_first_of("$`") == std::string::npos;
}

std::optional<std::string> LauncherReader::value(std::string_view name) const {
  const LauncherOption* const option = launcher.option(name);
  if (option == nullptr || !is_known(option->value())) return std::nullopt;
  return option->value();
}

std::optional<int> LauncherReader::number(std::string_view name, int least) {
  const LauncherOption* const option = launcher.option(name);
  return option == nullptr ? std::nullopt : number_in(name, option->value(), least);
}

std::optional<int> LauncherReader::number_in(std::string_view name, const std::string& text,
                                             int least) {
  if (!is_known(text)) {
    launcher.counts_by_variable = true;
    return std::nullopt;
  }
  std::string_view digits = trim(text);
  if (digits.starts_with('+')) digits.remove_prefix(1);
  if (const auto count = to_number<int>(digits); count && *count >= least && *count <= most)
    return count;
  reject("{}'s {} must be a whole number from {} to {}, and is {}", launcher.name,
         launcher.spelling(name), least, most, quote(text));
  return std::nullopt;
}

std::optional<std::string> LauncherReader::file(std::string_view name) {
  const auto path = value(name);
  launcher.counts_by_variable |= has(name) && !path;
  if (!path) return std::nullopt;
  auto text = setting.read ? setting.read(*path) : std::nullopt;
  if (!text) launcher.unread_file = *path;
  if (text && text->starts_with("\xEF\xBB\xBF")) text->erase(0, 3);
  return text;
}

void LauncherReader::leave_to_launcher(std::string_view names) {
  for (const LauncherOption& option : launcher.options) {
    if (launcher.unsupported.empty() && is_one_of(names, option.name))
      launcher.unsupported = launcher.spelling(option.name);
  }
}

void LauncherReader::set_variables(std::string_view entries) {
  std::map<std::string, std::vector<std::string>> by_option;
  for (const std::string& entry : split(entries, ' ')) {
    std::vector<std::string> parts = split(entry, '=');
    by_option[parts[0]] = parts;
  }
  for (const LauncherOption& option : launcher.options) {
    const auto found = by_option.find(option.name);
    if (found == by_option.end()) continue;
    const std::vector<std::string>& parts = found->second;
    launcher.environment[parts[1]] = parts.size() > 2 ? parts[2] : option.value();
  }
}

void LauncherReader::count_listed_gpus() {
  using Counts = Launcher::Counts;
  if (launcher.counts == Counts::nothing || launcher.counts == Counts::cpus || setting.expanded)
    return;
  for (const char* name : {"CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"}) {
    const std::string list = value_of(setting.environment, name);
    if (list.empty() || list == "-1" || !is_known(list)) continue;
    launcher.per_node = static_cast<int>(split(list, ',').size());
    launcher.uses_gpus = true;
  }
}

void LauncherReader::choose_start() {
  if (has("module") && has("no-python")) {
    reject("{} takes only one of {} and {}", launcher.name, launcher.spelling("module"),
           launcher.spelling("no-python"));
  }
  if (has("module")) launcher.starts = Launcher::Starts::module;
  if (has("no-python")) launcher.starts = Launcher::Starts::program;
}

}  // namespace sgang::spec
