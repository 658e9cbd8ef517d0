#include "launcher/import/sbatch/cautions.h"

#include <algorithm>

#include "base/text.h"
#include "launcher/jobfile/checks/secret_values.h"
#include "launcher/jobfile/job_file.h"

namespace sgang::import::sbatch {
namespace {

void note_argument(std::string_view expansion, const Location& where, Script& script) {
  if (!expansion.starts_with('$') || expansion.starts_with("$(")) return;
  const std::string_view name = expansion.substr(expansion.starts_with("${") ? 2 : 1);
  const bool numbered = name.find_first_of("123456789") == 0;
  if (name.starts_with('0') || name.starts_with("BASH_SOURCE")) {
    script.warn(where,
                fmt::format("{} was Slurm's copy of the script, and is none now", expansion));
  } else if (numbered && name.find('-') == name.npos) {
    script.leave_out(where, fmt::format("a job file has no arguments; write the value of {} in its "
                                        "place",
                                        expansion));
  } else if (numbered || name.find_first_of("@*") == 0 || name == "#") {
    script.warn(where, fmt::format("a job file has no arguments, so {} is as if sbatch were given "
                                   "none",
                                   expansion));
  }
}

// Not in a function, which has arguments of its own.
void note_arguments(const std::vector<Pipeline>& body, Script& script) {
  for (const Pipeline& line : body) {
    for (const ShellCommand& command : line.commands) {
      if (command.kind == ShellCommand::Kind::function) continue;
      const auto look_at = [&](const ShellWord& word) {
        for (const std::string_view text : word.expansion_texts()) {
          note_argument(text, script.at(word.offset), script);
        }
      };
      std::ranges::for_each(command.prefix, look_at);
      std::ranges::for_each(command.words, look_at);
      for (const spec::Redirection& one : command.redirections) look_at(one.target);
      note_arguments(command.body, script);
    }
  }
}

// What is left of `export TOKEN=...` once its value has gone.
bool only_passes_secret(const Statement& statement, const NameSet& secrets) {
  const std::vector<const ShellWord*> words = statement.assignments();
  return !words.empty() && std::ranges::all_of(words, [&](const ShellWord* word) {
    const std::string name = assigned_name(*word);
    return secrets.contains(name) && word->text == name + "=${" + name + "}";
  });
}

bool logs_in_to_wandb(const Statement& statement, const NameSet& secrets) {
  return statement.program() == "wandb" && statement.only()->has_word("login") &&
         statement.only()->has_word("${WANDB_API_KEY} $WANDB_API_KEY") &&
         secrets.contains("WANDB_API_KEY");
}

// A value that stood in single quotes, or in such a here-document, has become a plain ${NAME}.
void note_unexpanded_secrets(const Statement& statement, const NameSet& secrets, Script& script) {
  const auto note_those_in = [&](std::string_view text, const NameSet& expanded) {
    for (const std::string& name : names_in(text).expanded) {
      if (!secrets.contains(name) || expanded.contains(name)) continue;
      script.leave_out(
          statement,
          fmt::format(
              "no shell expands ${{{}}} in these quotes; have the program read that variable",
              name));
    }
  };
  bool has_quoted_document = false;
  spec::for_each_command(statement.lines, [&](const ShellCommand& command, const Pipeline&) {
    for (const auto& [how, target] : command.redirections) {
      has_quoted_document |= is_one_of("<< <<-", how) && !target.is_unquoted();
    }
    if (spec::find_shell_call(command.texts())) return;
    for (const std::vector<ShellWord>* words : {&command.prefix, &command.words}) {
      for (const ShellWord& word : *words) {
        Names expanded;
        for (const std::string_view text : word.expansion_texts()) expanded.add(text);
        note_those_in(word.text, expanded.expanded);
      }
    }
  });
  if (has_quoted_document) note_those_in(script.text(statement), {});
}

// srun takes its defaults from these.
void note_changed_counts(const Statement& statement, Script& script) {
  if (statement.program() != "unset" && statement.assignments().empty()) return;
  const ShellCommand& command = *statement.only();
  for (const ShellWord& word : command.words.empty() ? command.prefix : command.words) {
    const std::string name = word.text.substr(0, word.text.find('='));
    if (!is_one_of("SLURM_JOB_NUM_NODES SLURM_NNODES SLURM_NPROCS SLURM_NTASKS", name)) continue;
    script.leave_out(statement,
                     fmt::format("{} no longer decides what srun starts; the roles do", name));
  }
}

// The job file's own check says, for a job that has this statement alone.
bool shows_secret(const Statement& statement, const NameSet& secrets, Script& script) {
  const Location where = script.at(statement.offset);
  const std::string text = script.text(statement);
  Node listed = map_at(where);
  for (const std::string& name : names_in(text).expanded) {
    if (!secrets.contains(name) && !spec::is_well_known_secret(name)) continue;
    Node& entry = listed.children.emplace_back(scalar(where, "${" + name + "}"));
    entry.key = name;
  }
  if (listed.children.empty()) return false;
  Node job = map_at(where);
  put(job, "name", where, "job");
  put(job, "command", where, "true");
  put(job, "setup", where, text);
  put(job, "secrets", std::move(listed));
  try {
    spec::job_from_tree(std::move(job), "/", {});
    return false;
  } catch (const InputError& error) {
    script.leave_out(statement,
                     std::string(std::string_view(error.what()).substr(where.text().size() + 2)));
    return true;
  }
}

bool is_harmful(const Statement& statement, bool in_command, Script& script) {
  if (statement.is_function()) return false;
  bool again = false;
  bool redirects_shell = false;
  spec::for_each_command(statement.lines, [&](const ShellCommand& command, const Pipeline&) {
    again |= requeues(command);
    redirects_shell |=
        command.words.empty() && command.prefix.size() == 1 && command.prefix[0].text == "exec";
  });
  if (again) {
    script.leave_out(statement, "sgang requeues a job itself; see restart.requeue");
  } else if (redirects_shell && !in_command) {
    script.leave_out(statement, "this redirection would not reach the ranks; see `sgang logs`");
  }
  return again || (redirects_shell && !in_command);
}

// These undo what only the shell of `setup` has, and the job is over anyway.
void drop_final_cleanup(Statements& statements, size_t least, Script& script) {
  while (statements.size() > least) {
    const Statement& last = *statements.back();
    if (last.program() != "deactivate" &&
        !(is_one_of(". conda mamba micromamba module source", last.program()) &&
          last.only()->has_word("deactivate purge unload"))) {
      return;
    }
    script.warn(last, "this is left out: nothing runs after it");
    statements.pop_back();
  }
}

}  // namespace

void review_statements(Launch& launch, const NameSet& secrets, Script& script) {
  for (const Statement& statement : script.statements()) {
    note_arguments(statement.lines, script);
    if (!secrets.empty()) note_unexpanded_secrets(statement, secrets, script);
  }
  for (const Statement* statement : launch.before) {
    if (!launch.steps.empty()) note_changed_counts(*statement, script);
  }
  for (Statements* list : {&launch.before, &launch.own, &launch.after}) {
    const bool in_command = list == &launch.own;
    const Statement* const first = list->empty() ? nullptr : list->front();
    std::erase_if(*list, [&](const Statement* statement) {
      const bool is_first_of_command = in_command && statement == first;
      if (only_passes_secret(*statement, secrets) && !is_first_of_command) return true;
      if (logs_in_to_wandb(*statement, secrets) && !is_first_of_command) {
        script.warn(*statement, "this is left out: wandb reads WANDB_API_KEY itself");
        return true;
      }
      const bool unfit =
          is_harmful(*statement, in_command, script) || shows_secret(*statement, secrets, script);
      return unfit && !is_first_of_command;
    });
  }
  drop_final_cleanup(launch.own, 1, script);
  drop_final_cleanup(launch.after, 0, script);
}

void review_launcher(const Launch& launch, const Resources& role, bool exclusive, Script& script) {
  if (launch.step_has_launcher && role.tasks > std::max(role.nodes, 1)) {
    script.warn(script.at(launch.steps[0].offset),
                "srun started this launcher several times on a node; under sgang the replicas are "
                "the launcher's own processes");
  }
  for (const Statement* statement : launch.own) {
    if (role.tasks_given || !statement->calls("mpiexec mpirun")) continue;
    const std::string cause =
        "without --ntasks, mpirun had a slot for each CPU that Slurm gave the job; it now has one "
        "for each replica, so give the role its per_node";
    exclusive ? script.leave_out(*statement, cause) : script.warn(*statement, cause);
  }
}

void review_allocation(const Launch& launch, const Resources& before, const Resources& after,
                       Script& script) {
  if (before.tasks == after.tasks && before.nodes == after.nodes && before.cpus == after.cpus)
    return;
  const spec::Environment had = before.variables();
  const spec::Environment has = after.variables();
  const auto look_at = [&](const std::string& text, const Location& where) {
    for (const std::string& name : names_in(text).expanded) {
      if (!had.contains(name) || had.at(name) == spec::value_of(has, name)) continue;
      script.leave_out(where, fmt::format("{} was {} here, and the job now asks for another shape",
                                          name, had.at(name)));
    }
  };
  for (const Statements* list : {&launch.before, &launch.own, &launch.after}) {
    for (const Statement* statement : *list) {
      if (statement->is_inert()) continue;
      look_at(script.text(*statement), script.at(statement->offset));
      const auto step = launch.other_steps.find(statement);
      if (step != launch.other_steps.end() && step->second.runs_program()) {
        script.leave_out(*statement,
                         "this srun had the script's allocation, and the job asks for "
                         "that of its command");
      }
    }
  }
  for (const Step& step : launch.steps) {
    look_at(script.text(step.parts.back().offset, step.parts.back().end), script.at(step.offset));
  }
}

}  // namespace sgang::import::sbatch
