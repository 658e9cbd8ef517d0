#include "launcher/import/sbatch/sbatch.h"

#include <algorithm>

#include "base/text.h"
#include "launcher/command/shell_commands.h"
#include "launcher/import/sbatch/cautions.h"
#include "launcher/import/sbatch/job_text.h"
#include "launcher/import/sbatch/options.h"
#include "launcher/import/sbatch/roles.h"
#include "launcher/import/sbatch/secrets.h"
#include "launcher/import/sbatch/setup.h"
#include "launcher/import/sbatch/shells.h"
#include "launcher/import/sbatch/signals.h"
#include "launcher/import/sbatch/step_command.h"
#include "launcher/yaml/source_text.h"

namespace sgang::import {
namespace sbatch {
namespace {

// Of `#!/bin/bash -l` or `#!/usr/bin/env bash`. Empty if the line is not such.
std::string interpreter_of(std::string_view line) {
  if (!line.starts_with("#!")) return "";
  for (const std::string& word : split(trim(line.substr(2)), ' ')) {
    const std::string_view name = spec::program_name(word);
    if (!name.empty() && name != "env" && !name.starts_with('-')) return std::string(name);
  }
  return "";
}

// As they are left by copying from a page or a document.
void refuse_pasted_text(const std::string& text, const Location& file) {
  int number = 0;
  for (const std::string& line : split(text, '\n')) {
    const Location where{file.source, ++number, 1};
    if (line.starts_with("```")) where.refuse("a Markdown fence is left in the file");
    if (line.starts_with("<<<<<<<")) where.refuse("a merge conflict is left in the file");
    if (line.starts_with("\u00A0") || line.starts_with("\u3000") ||
        (line.starts_with("#SBATCH") && line.find("\u00A0") < line.find('#', 1))) {
      where.refuse("a no-break or wide space is in this line; use plain spaces");
    }
    if (line.starts_with("#SBATCH") &&
        (line.find(" \u2013") < line.find('#', 1) || line.find(" \u2014") < line.find('#', 1))) {
      where.refuse("a typographic dash starts an option; use plain ones");
    }
  }
}

class Translator {
 public:
  Translator(Script& script, const std::map<std::string, int>& secrets)
      : script_(script), secrets_(secrets), job_(map_at(script.at_line(1))) {}

  Node translate(const std::string& path) {
    header_ = read_header(script_);
    for (Options& options : header_) allocation_.push_back(read_allocation(options, script_));
    place_name(header_[0], path, job_, script_);
    const auto chdir =
        header_[0].contains("chdir") ? std::optional(header_[0]["chdir"]) : std::nullopt;
    const auto warning = take(header_[0], "signal");

    Values values(script_, allocation_[0].variables());
    launch_ = find_launch(script_, values, header_.size() > 1);
    Statements on_exit = place_signals(launch_, warning, job_, script_);
    review_statements(launch_, place_secrets(), script_);

    const Roles roles = roles_of(launch_, allocation_, script_);
    place_roles(roles, header_, job_, script_);
    review_allocation(launch_, allocation_[roles.roles[0].component], roles.roles[0].resources,
                      script_);
    review_launcher(launch_, roles.roles[0].resources, header_[0].contains("exclusive"), script_);
    if (launch_.has_launcher) ask_for_no_other_gpus();
    place_sbatch_options(header_[0], job_, script_);

    place_modules(launch_.before, job_, script_);
    if (launch_.steps.size() == 1 && allocation_.size() == 1) {
      place_framework(launch_, roles.roles[0].resources, values, job_, script_);
      place_node_setup(launch_, allocation_[0], job_, handover_, script_);
    }
    Words first_lines = first_lines_of_setup(chdir);
    place_srun_options(roles.srun, job_, handover_, script_);
    if (launch_.condition.empty()) place_env(launch_.before, job_, handover_, script_);
    Shells shells(launch_, std::move(on_exit), std::move(first_lines), handover_, script_);
    place_commands(roles, shells);
    place_hooks(shells);
    place_restarts();
    return std::move(job_);
  }

 private:
  // In a role that gives no number, a launcher's options would.
  void ask_for_no_other_gpus() {
    for (Node& role : spec::entry(job_, "roles", job_.location).children) {
      if (role.find("gpus") == nullptr) put(role, "gpus", role.location, 0);
    }
  }

  NameSet place_secrets() {
    // Not those that were only in a comment.
    Names used;
    for (const Statement& statement : script_.statements()) used.add(script_.text(statement));
    for (const auto& [name, option] : header_[0]) used.add(option.text());
    NameSet names;
    Node listed = map_at(job_.location);
    for (const auto& [name, line] : secrets_) {
      if (!used.has(name)) continue;
      const Location where = script_.at_line(line);
      script_.warn(
          where, fmt::format("the job file holds no secret; export {} before you submit it", name));
      Node& entry = listed.children.emplace_back(map_at(where));
      put(entry, "env", where, name);
      entry.key = name;
      entry.key_location = where;
      handover_.add_exported(*names.insert(name).first);
    }
    if (!names.empty()) put(job_, "secrets", std::move(listed));
    return names;
  }

  Words first_lines_of_setup(const std::optional<Option>& chdir) {
    // It may be a `cd`, and place_workdir() must then see it.
    const bool moves = !launch_.condition.empty() && launch_.steps[0].statement->calls("cd pushd");
    if (moves) launch_.before.push_back(launch_.steps[0].statement);
    Words lines{place_workdir(launch_.before, chdir, job_, handover_, script_)};
    if (moves) launch_.before.pop_back();
    // A role's GPUs are never asked for as a total.
    const std::string total = spec::value_of(allocation_[0].variables(), "SLURM_GPUS");
    if (!total.empty() && names_in(script_.text()).has("SLURM_GPUS")) {
      lines.push_back("SLURM_GPUS=" + total);
    }
    std::erase(lines, "");
    return lines;
  }

  void place_commands(const Roles& roles, Shells& shells) {
    const bool restores_ranks = job_.find("framework") == nullptr;
    if (!launch_.own.empty()) {
      const Location where = script_.at(launch_.own[0]->offset);
      put(job_, "command", where, shells.command(shells.own_line(), restores_ranks));
      if (roles.roles[0].resources.tasks == 1) return;
      put(job_, "launch", where, "once");
      if (roles.roles[0].resources.nodes > 1 && !launch_.has_launcher) {
        script_.warn(where, "with no srun this runs once, on the first node, as it did");
      }
      return;
    }
    std::map<const Step::Part*, std::string> commands;
    for (const Role& role : roles.roles) {
      if (commands.contains(role.program)) continue;
      commands[role.program] =
          shells.command(command_of(*role.step, *role.program, handover_, script_), restores_ranks);
    }
    std::vector<Node>& keys = spec::entry(job_, "roles", job_.location).children;
    for (size_t i = 0; i < roles.roles.size() && commands.size() > 1; ++i) {
      const Role& role = roles.roles[i];
      put(keys[i], "command", script_.at(role.step->offset), commands[role.program]);
    }
    if (commands.size() > 1) return;
    put(job_, "command", script_.at(roles.roles[0].step->offset), commands.begin()->second);
  }

  void place_hooks(Shells& shells) {
    if (const Node* const copies = job_.find("node_setup")) {
      Words lines = handover_.lines_before(copies->text, false);
      lines.push_back(copies->text + "\n");
      put(job_, "node_setup", Location(copies->location), join(lines, "\n"));
    }
    const auto start_of = [&](const Statements& list) {
      return list.empty() ? job_.location : script_.at(list[0]->offset);
    };
    if (const std::string text = shells.teardown(); !text.empty()) {
      put(job_, "teardown", start_of(launch_.after), text);
      // Only the time limit bounded these lines.
      if (!std::ranges::all_of(launch_.after, &Statement::is_inert)) {
        const Node* const limit =
            job_.find("slurm") != nullptr ? job_.find("slurm")->find("time") : nullptr;
        const auto seconds = spec::parse_duration(limit != nullptr ? limit->text : "");
        put(job_, "teardown_timeout", job_.location,
            seconds ? spec::format_duration(*seconds) : "30d");
      }
    }
    if (const std::string text = shells.setup(); !text.empty()) {
      put(job_, "setup", start_of(launch_.before), text);
    }
  }

  void place_restarts() {
    if (launch_.retries) {
      const Statement& loop = *launch_.steps[0].statement;
      put(job_, "restart.max", script_.at(loop.offset), *launch_.retries);
      return script_.warn(loop, "restart.max takes the place of this loop, with its own back-off");
    }
    // A launcher's option of this name is the default of restart.max.
    std::vector<std::string> words = spec::names_within(script_.text());
    std::erase(words, "");
    const auto restarts = std::ranges::adjacent_find(words, [](auto& option, auto& value) {
      return is_one_of("max_restarts restarts", option) && value != "0";
    });
    const bool named = script_.text().find("-restarts") != std::string::npos ||
                       script_.text().find("max_restarts") != std::string::npos;
    if (!named || restarts == words.end()) put(job_, "restart.policy", job_.location, "never");
  }

  Script& script_;
  const std::map<std::string, int>& secrets_;
  Node job_;
  std::vector<Options> header_;
  std::vector<Resources> allocation_;
  Launch launch_;
  Handover handover_;
};

}  // namespace
}  // namespace sbatch

bool is_batch_script(std::string_view bytes, const std::string& path) {
  const bool by_name =
      path.ends_with(".sbatch") || path.ends_with(".slurm") || path.ends_with(".sh");
  std::string text;
  try {
    text = yaml::normalize(bytes, {std::make_shared<const std::string>(path)});
  } catch (const InputError&) {
    return by_name || bytes.starts_with("#!");
  }
  bool marked = false;
  for (const std::string& line : split(text, '\n')) {
    const std::string_view content = trim(line);
    marked |= content.starts_with("#!") || content.starts_with("#SBATCH");
    if (content.empty() || content.starts_with('#') || content.starts_with("```")) continue;
    const std::string_view word = content.substr(0, content.find_first_of(" \t"));
    const bool is_yaml = (word.size() > 1 && word.ends_with(':')) || word == "---" ||
                         word == "%YAML" || (word.starts_with('{') && (word.size() > 1 || !marked));
    return !is_yaml && (marked || by_name);
  }
  return marked;
}

ConvertedScript convert_batch_script(std::string_view bytes, const std::string& path,
                                     const fs::path& directory, spec::ReadOptions options) {
  const Location file{std::make_shared<const std::string>(path)};
  const std::string text = yaml::normalize(bytes, file);
  sbatch::refuse_pasted_text(text, file);
  const std::string shell = sbatch::interpreter_of(text.substr(0, text.find('\n')));
  if (!shell.empty() && !is_one_of("bash sh dash ksh zsh", shell)) {
    file.refuse("this is a script for {}, and only those for bash and its kin can be converted",
                quote(shell));
  }
  sbatch::Redacted redacted = sbatch::without_secrets(text);
  sbatch::Script script(std::move(redacted.text), file);
  if (is_one_of("ksh zsh", shell)) script.warn(script.at_line(1), "bash now runs these lines");
  Node job = sbatch::Translator(script, redacted.variables).translate(path);
  spec::apply_overrides(job, std::exchange(options.overrides, {}));

  ConvertedScript result{.text = sbatch::job_text(job)};
  try {
    spec::job_from_tree(std::move(job), directory, options);
  } catch (const InputError& error) {
    if (!script.leave_out(error)) throw;
  }
  const std::vector<sbatch::Note> notes = script.notes();
  for (const sbatch::Note& note : notes) {
    result.messages.push_back(fmt::format("{}: {}: {}", note.where.text(),
                                          note.placed ? "warning" : "not placed", note.cause));
    if (!note.placed) ++result.left_out;
  }
  result.text.insert(0,
                     "# From a batch script. Keep it in the folder from which you ran sbatch.\n" +
                         sbatch::notes_as_comments(notes, script));
  if (result.text.size() > yaml::largest_file) {
    file.refuse("its job file would be larger than the limit of {} KiB", yaml::largest_file >> 10);
  }
  return result;
}

}  // namespace sgang::import
