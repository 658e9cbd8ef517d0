#include "launcher/import/sbatch/handover.h"

#include "base/text.h"

namespace sgang::import::sbatch {
namespace {

// No file that a script reads is needed for these.
bool is_always_there(std::string_view name) {
  return is_one_of(
      "_ BASH* FUNCNAME HOME HOSTNAME IFS LINENO OLDPWD PATH PIPESTATUS PWD RANDOM SECONDS SGANG_* "
      "SHELL SLURM* UID USER",
      name);
}

std::string with_spaces(const NameSet& names) { return join({names.begin(), names.end()}, " "); }

}  // namespace

void Handover::add_to_setup(const Statement& statement, const Script& script) {
  in_setup_.add(script.text(statement));
  sources_ |= statement.calls("source . eval");
  if (statement.program() == "export") {
    for (const ShellWord& word : statement.only()->words) {
      exported_.insert(word.text.substr(0, word.text.find('=')));
    }
  }
  spec::for_each_command(statement.lines, [&](const ShellCommand& command, const Pipeline&) {
    if (command.kind == ShellCommand::Kind::function && !command.words.empty()) {
      functions_[command.words[0].text] = script.text(command.offset, command.end);
    }
    const bool fills_array = is_one_of("mapfile readarray", command.program());
    for (const ShellWord& word : command.words.empty() ? command.prefix : command.words) {
      if (fills_array) arrays_.insert(word.text);
      const std::string name = assigned_name(word);
      if (name.empty()) continue;
      assignments_[name] += word.text + ' ';
      const std::string_view how = std::string_view(word.text).substr(name.size());
      if (how.starts_with("=(") || how.starts_with("+=(") || how.starts_with('[')) {
        arrays_.insert(name);
      }
    }
  });
}

std::string Handover::evaluate_once(const std::string& word, const std::string& purpose) {
  const auto [entry, is_new] = evaluated_.try_emplace(word, "SCRIPT_" + purpose);
  std::string& name = entry->second;
  if (!is_new) return name;
  if (!taken_.insert(name).second) name += fmt::format("_{}", evaluated_.size());
  exported_.insert(name);
  lines_.push_back(fmt::format("export {}={}", name, word));
  return name;
}

// With what the functions that it calls use, and what `eval` may find in a variable.
Names Handover::used_by(const std::string& text) const {
  Names used;
  NameSet followed;
  bool evaluates = false;
  for (std::vector<std::string_view> pending{text}; !pending.empty();) {
    const std::string_view next = pending.back();
    pending.pop_back();
    Names found = names_in(next);
    evaluates |= found.bare.contains("eval");
    // In arithmetic and in an index, a variable needs no "$".
    const bool computes = next.find("((") != next.npos || !found.indexed.empty();
    for (const std::string& name : found.bare) {
      const auto function = functions_.find(name);
      if (function != functions_.end() && followed.insert(name + "()").second) {
        pending.push_back(function->second);
      }
      if (computes && assignments_.contains(name)) used.expanded.insert(name);
    }
    for (const std::string& name : found.expanded) {
      const auto value = assignments_.find(name);
      if (value == assignments_.end()) continue;
      if (evaluates && followed.insert(name).second) pending.push_back(value->second);
    }
    used.expanded.merge(found.expanded);
    used.indexed.merge(found.indexed);
    used.bare.merge(found.bare);
  }
  return used;
}

Words Handover::lines_before(const std::string& text, bool restores_ranks) {
  const Names used = used_by(text);
  Words lines;
  bool needs_arrays = false;
  for (const std::string& name : used.expanded) {
    if (!is_set(name) && (!sources_ || is_always_there(name))) continue;
    if (arrays_.contains(name) || used.indexed.contains(name)) {
      wanted_arrays_.insert(name);
      needs_arrays = true;
    } else if (restores_ranks && is_rank_variable(name) && is_set(name)) {
      lines.push_back(fmt::format("{}=${}", name, evaluate_once("${" + name + ":-}", name)));
    } else if (!exported_.contains(name) && !is_always_there(name)) {
      wanted_.insert(name);
    }
  }
  for (const std::string& name : used.bare) {
    if (functions_.contains(name)) wanted_functions_.insert(name);
  }
  if (needs_arrays) lines.emplace_back(R"(eval "$SCRIPT_ARRAYS")");
  return lines;
}

Words Handover::end_of_setup() const {
  Words lines = lines_;
  if (!wanted_arrays_.empty()) {
    lines.push_back(fmt::format("export SCRIPT_ARRAYS=$(declare -p {} 2>/dev/null)",
                                with_spaces(wanted_arrays_)));
  }
  if (!wanted_functions_.empty()) lines.push_back("export -f " + with_spaces(wanted_functions_));
  if (!wanted_.empty()) lines.push_back("export " + with_spaces(wanted_));
  return lines;
}

}  // namespace sgang::import::sbatch
