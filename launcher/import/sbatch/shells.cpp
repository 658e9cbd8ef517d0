#include "launcher/import/sbatch/shells.h"

#include <algorithm>

#include "base/text.h"

namespace sgang::import::sbatch {
namespace {

// A hook stops at its first command that fails.
constexpr const char* go_on_after_failure =
    "set +e; trap - ERR  # as in the script, a line that fails does not end the job";

void extend(Words& lines, const Words& more) {
  lines.insert(lines.end(), more.begin(), more.end());
}

std::string as_text(const Words& lines) { return lines.empty() ? "" : join(lines, "\n") + "\n"; }

// What a `set` with these words leaves of the option -e.
bool errexit_after(const Words& words, bool before) {
  for (size_t i = 1; i < words.size(); ++i) {
    const std::string& word = words[i];
    if (word == "errexit") before = words[i - 1].starts_with('-');
    if (word.find_first_of("-+") == 0 && word.find('e') != word.npos) before = word[0] == '-';
  }
  return before;
}

// As in `#!/bin/bash -ex`.
std::string options_of_first_line(std::string_view line) {
  const size_t dash = line.find(" -");
  if (!line.starts_with("#!") || dash == line.npos || line.substr(dash).starts_with(" --"))
    return "";
  std::string letters(line.substr(dash + 2));
  std::erase_if(letters, [](char c) { return c != 'e' && c != 'u' && c != 'x'; });
  return letters.empty() ? "" : "set -" + letters;
}

bool may_exit_with_0(const Statement& statement, const Script& script) {
  bool found = false;
  spec::for_each_command(statement.lines, [&](const ShellCommand& command, const Pipeline&) {
    if (command.program() != "exit") return;
    const std::string_view before = std::string_view(script.text()).substr(0, command.offset);
    const bool after_failure = before.ends_with("||") || before.ends_with("|| ");
    found |= command.words.size() > 1 ? to_number<int>(command.words[1].text).value_or(0) == 0
                                      : !after_failure;
  });
  return found;
}

// `conda activate` needs a function, which `setup` has and cannot pass on.
Words conda_for(const std::string& text) {
  if (text.find("conda activate") == text.npos && text.find("conda deactivate") == text.npos) {
    return {};
  }
  return {R"([ -z "${CONDA_EXE:-}" ] || . "${CONDA_EXE%/*/*}/etc/profile.d/conda.sh")"};
}

}  // namespace

Shells::Shells(const Launch& launch, Statements on_exit, Words first_lines, Handover& handover,
               Script& script)
    : launch_(launch),
      on_exit_(std::move(on_exit)),
      first_lines_(std::move(first_lines)),
      handover_(handover),
      script_(script) {
  if (const std::string line = options_of_first_line(script.line(1)); !line.empty()) {
    options_.push_back(line);
    first_lines_.insert(first_lines_.begin(), line);
    stops_at_failure_ = errexit_after(split(line, ' '), false);
  }
  if (!launch.condition.empty()) handover.add_to_setup(*launch.steps[0].statement, script);
  for (const Statement* statement : launch.before) {
    handover.add_to_setup(*statement, script);
    may_exit_ |= may_exit_with_0(*statement, script);
    const Words words = statement->only() != nullptr ? statement->only()->texts() : Words();
    if (words.size() < 2) continue;
    if (is_one_of("ulimit umask", words[0])) {
      if (words.size() > 2 || !words[1].starts_with('-'))
        limits_.push_back(script.text(*statement));
    } else if (words[0] == "set" && (words[1] == "--" || words[1].find_first_of("-+") != 0)) {
      script.leave_out(*statement, "these arguments reach only the other lines of setup");
    } else if (is_one_of("set shopt", words[0])) {
      options_.push_back(script.text(*statement));
      if (words[0] == "set") stops_at_failure_ = errexit_after(words, stops_at_failure_);
    }
  }
}

std::string Shells::finished_setup() {
  return fmt::format(R"([ -n "${{{}:-}}" ] || exit 0)", handover_.evaluate_once("1", "SETUP_DONE"));
}

std::string Shells::own_line() const {
  Words lines;
  // One simple command has no use for them.
  if (launch_.own.size() > 1 || launch_.own[0]->only() == nullptr) lines = options_;
  for (const Statements* list : {&on_exit_, &launch_.own}) {
    for (const Statement* statement : *list) lines.push_back(script_.text(*statement));
  }
  return join(lines, "\n");
}

std::string Shells::command(const std::string& line, bool restores_ranks) {
  Words lines;
  if (may_exit_) lines.push_back(finished_setup());
  // srun passes the limits of its shell on to its tasks.
  Words own = limits_;
  own.push_back(line);
  extend(lines, handover_.lines_before(join(own, "\n"), restores_ranks));
  if (!launch_.own.empty()) extend(lines, conda_for(line));
  extend(lines, own);
  return as_text(lines);
}

std::string Shells::teardown() {
  if (!launch_.own.empty()) return "";
  Words traps;
  for (const Statement* statement : on_exit_) traps.push_back(script_.text(*statement));
  Words later;
  for (const Statement* statement : launch_.after) later.push_back(script_.text(*statement));
  const bool only_exits = later.size() == 1 && launch_.after[0]->program() == "exit";
  if (only_exits) later.clear();
  const std::string status = R"((exit "$SGANG_EXIT_CODE"))";
  const bool reads_status = !later.empty() && (later[0].find("$?") != std::string::npos ||
                                               later[0].find("PIPESTATUS") != std::string::npos);
  if (!launch_.consequence.empty()) {
    later.insert(later.begin(), status + launch_.consequence);
    // A list that a failure cuts short is no failure of the teardown's.
    if (later.size() == 1) later.emplace_back("true");
  } else if (reads_status) {
    later.insert(later.begin(), status);
  }
  if (traps.empty() && later.empty()) return "";

  const std::string text = as_text(limits_) + as_text(traps) + as_text(later);
  Words lines;
  // Without the variables of `setup`, a line such as `rm -r $DIR/*` would do harm.
  if (!launch_.before.empty() || !launch_.condition.empty()) lines.push_back(finished_setup());
  if (!stops_at_failure_) lines.emplace_back(go_on_after_failure);
  extend(lines, handover_.lines_before(text, false));
  extend(lines, conda_for(text));
  extend(lines, limits_);
  extend(lines, options_);
  extend(lines, traps);
  // A trap finds the script's status in $?.
  const bool trap_reads_status = !traps.empty() && script_.text().find("$?") != std::string::npos;
  const std::string leave = trap_reads_status ? R"(exit "$SGANG_EXIT_CODE")" : "exit 0";
  if (later.empty()) {
    if (trap_reads_status) lines.push_back(leave);
  } else if (stops_at_failure_ && launch_.consequence.empty()) {
    lines.push_back(R"([ "$SGANG_STATE" = Succeeded ] || )" + leave);
  } else {
    lines.push_back(R"([ "$SGANG_STATE" != Cancelled ] || )" + leave);
  }
  extend(lines, later);
  return as_text(lines);
}

std::string Shells::setup() {
  const Statements& statements = launch_.before;
  const auto cannot_fail = [](const Statement* statement) {
    return statement->is_function() || is_one_of("echo export set", statement->program()) ||
           (!statement->assignments().empty() &&
            std::ranges::all_of(statement->assignments(), [](const ShellWord* word) {
              return word->text.find("$(") == std::string::npos &&
                     word->text.find('`') == std::string::npos;
            }));
  };
  // Up to the `set -e`, if there is one.
  const auto strict = std::ranges::find_if(statements, [&](const Statement* statement) {
    return stops_at_failure_ && statement->program() == "set" &&
           errexit_after(statement->only()->texts(), false);
  });
  const bool strict_throughout = stops_at_failure_ && strict == statements.end();
  const bool relaxes = std::ranges::any_of(statements, [](const Statement* statement) {
    return statement->program() == "set" && !errexit_after(statement->only()->texts(), true);
  });
  Words lines;
  if (relaxes || (!strict_throughout && !std::all_of(statements.begin(), strict, cannot_fail))) {
    lines.emplace_back(go_on_after_failure);
  }
  extend(lines, first_lines_);
  for (const Statement* statement : statements) lines.push_back(script_.text(*statement));
  if (!launch_.condition.empty()) lines.push_back(launch_.condition + " || exit");
  const Words end = handover_.end_of_setup();
  extend(lines, end);
  // The status of its last line is that of `setup`.
  if (end.empty() && launch_.condition.empty() && !statements.empty() &&
      !cannot_fail(statements.back()) &&
      (!stops_at_failure_ || statements.back()->only() == nullptr)) {
    lines.emplace_back("true");
  }
  return as_text(lines);
}

}  // namespace sgang::import::sbatch
