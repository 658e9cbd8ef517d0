#include "launcher/import/sbatch/setup.h"

#include <algorithm>

#include "base/text.h"
#include "launcher/import/sbatch/step_command.h"

namespace sgang::import::sbatch {
namespace {

bool has_expansions(const ShellCommand& command) {
  return std::ranges::any_of(command.words, [](const auto& w) { return !w.expansions.empty(); });
}

// Whether it starts nothing that a variable or a module could change.
bool is_quiet(const Statement& statement) {
  if (statement.is_inert() || statement.is_function()) return true;
  if (is_one_of("cd mkdir ulimit umask", statement.program())) return true;
  const std::vector<const ShellWord*> words = statement.assignments();
  return !words.empty() && std::ranges::all_of(words, [](const ShellWord* word) {
    return std::ranges::all_of(word->expansion_texts(), [](std::string_view text) {
      const std::string_view inner = trim(spec::substituted_script(text));
      return text.find("$(", 1) == text.npos &&
             (inner.empty() || is_one_of("date* echo* expr* hostname* scontrol* shuf*", inner));
    });
  });
}

// For each name, how many of the statements have it.
std::map<std::string, int> mentions_in(const Statements& statements, const Script& script) {
  std::map<std::string, int> counts;
  for (const Statement* statement : statements) {
    Names names = names_in(script.text(*statement));
    names.bare.merge(names.expanded);
    for (const std::string& name : names.bare) ++counts[name];
  }
  return counts;
}

// The directory of `cd DIRECTORY`, perhaps with `|| exit`.
const ShellWord* directory_of(const Statement& statement) {
  const ShellCommand& first = statement.lines[0].commands[0];
  const bool guarded = statement.lines.size() == 2 &&
                       statement.lines[0].next == Pipeline::Next::on_failure &&
                       statement.lines[1].commands[0].program() == "exit";
  const bool plain = first.program() == "cd" && first.words.size() == 2;
  return plain && (statement.only() != nullptr || guarded) ? &first.words[1] : nullptr;
}

// Whether `framework` gives the variable what the script meant it to have.
bool is_boilerplate(const ShellWord& word, int tasks, Values& values) {
  const std::string name = assigned_name(word);
  const NameSet from = names_in(word.text).expanded;
  if (name == "WORLD_SIZE") {
    return values.assigned(word) == std::to_string(tasks) || from == NameSet{"SLURM_NTASKS"};
  }
  return is_one_of("MASTER_ADDR MASTER_PORT", name) ||
         (name == "RANK" && from == NameSet{"SLURM_PROCID"}) ||
         (name == "LOCAL_RANK" && from == NameSet{"SLURM_LOCALID"}) ||
         (name == "NODE_RANK" && from == NameSet{"SLURM_NODEID"});
}

}  // namespace

void place_modules(Statements& before, Node& job, const Script& script) {
  Node modules = map_at(script.at_line(1));
  bool at_top = true;
  std::erase_if(before, [&](const Statement* statement) {
    const ShellCommand* const command = statement->only();
    const Words words = statement->program() == "module" ? command->texts() : Words();
    const bool plain = words.size() > 1 && !has_expansions(*command) && command->prefix.empty() &&
                       command->redirections.empty() &&
                       std::all_of(words.begin(), words.end(), [](const std::string& word) {
                         return spec::is_plain_word(word) && !word.starts_with('-');
                       });
    const bool purges =
        plain && words.size() == 2 && words[1] == "purge" && modules.children.empty();
    const bool loads = plain && words.size() > 2 && is_one_of("add load", words[1]);
    at_top &= purges || loads || statement->is_inert();
    if (!at_top || (!purges && !loads)) return false;
    const Location where = script.at(statement->offset);
    if (purges) put(modules, "purge", where, "true");
    for (size_t i = 2; i < words.size(); ++i) append(modules, "load", scalar(where, words[i]));
    return true;
  });
  if (modules.children.empty()) return;
  put(job, "modules", modules.find("purge") != nullptr ? modules : modules.children[0]);
}

void place_framework(Launch& launch, const Resources& step, Values& values, Node& job,
                     Script& script) {
  // A task with several GPUs starts processes of its own, and works out their ranks.
  const bool by_task = step.gpu_request == spec::GpuRequest::gpus_per_task;
  const bool in_all = step.gpu_request == spec::GpuRequest::automatic;
  const int sharers = by_task ? 1 : in_all ? step.tasks : step.tasks / std::max(step.nodes, 1);
  if (launch.has_launcher || step.gpus.count > sharers || job.find("framework") != nullptr) return;
  std::map<const Statement*, std::string> lines;  // with the variable that each sets
  const Statement* address = nullptr;
  for (const Statement* statement : launch.before) {
    const std::vector<const ShellWord*> words = statement->assignments();
    if (words.size() == 1 && is_boilerplate(*words[0], step.tasks, values)) {
      lines[statement] = assigned_name(*words[0]);
      if (lines[statement] == "MASTER_ADDR") address = statement;
    } else if (std::ranges::any_of(names_in(script.text(*statement)).bare, is_rank_variable) &&
               !statement->is_inert()) {
      return;
    }
  }
  if (address == nullptr) return;
  put(job, "framework", script.at(address->offset), "pytorch");
  Statements others = launch.before;
  std::erase_if(others, [&](const Statement* statement) { return lines.contains(statement); });
  others.insert(others.end(), launch.after.begin(), launch.after.end());
  const std::map<std::string, int> used = mentions_in(others, script);
  const bool needed =
      std::ranges::any_of(lines, [&](auto& line) { return used.contains(line.second); });
  for (const auto& [statement, name] : lines) {
    script.warn(*statement, fmt::format("framework: pytorch gives each rank its {}", name));
  }
  if (!needed)
    std::erase_if(launch.before, [&](const Statement* one) { return lines.contains(one); });
}

void place_node_setup(Launch& launch, const Resources& allocation, Node& job, Handover& handover,
                      Script& script) {
  const auto copies_to_each_node = [&](const Step& step) {
    const Options& options = step.parts[0].options;
    const auto says_one_each = [&](const auto& option) {
      const int wanted = option.first == "ntasks-per-node" ? 1 : allocation.nodes;
      return is_one_of("nodes ntasks ntasks-per-node", option.first) &&
             to_number<int>(option.second.text()) == wanted;
    };
    return step.statement->only() != nullptr && step.parts.size() == 1 && step.problems.empty() &&
           is_one_of("cp mkdir rsync tar unzip", step.parts[0].words[0]) &&
           std::ranges::all_of(options, says_one_each) &&
           (options.contains("ntasks") || options.contains("ntasks-per-node") ||
            allocation.tasks == allocation.nodes);
  };
  Words lines;
  Location where;
  // It will run after all of `setup`, so only lines that change nothing may follow it.
  for (auto at = launch.before.rbegin(); at != launch.before.rend(); ++at) {
    const auto step = launch.other_steps.find(*at);
    if (step != launch.other_steps.end() && copies_to_each_node(step->second)) {
      lines.push_back(command_of(step->second, step->second.parts[0], handover, script));
      where = script.at(std::exchange(*at, nullptr)->offset);
    } else if (!(*at)->is_inert()) {
      break;
    }
  }
  std::erase(launch.before, nullptr);
  std::ranges::reverse(lines);
  if (!lines.empty()) put(job, "node_setup", where, join(lines, "\n"));
}

void place_env(Statements& before, Node& job, Handover& handover, const Script& script) {
  const std::map<std::string, int> mentions = mentions_in(before, script);
  const auto can_move = [&](const ShellWord* word) {
    const std::string name = assigned_name(*word);
    // srun reads some itself, and `env` would win over what Slurm and `framework` set.
    return word->text[name.size()] == '=' &&
           word->text.find_first_of("$`~(") == std::string::npos && mentions.contains(name) &&
           mentions.at(name) == 1 && !is_rank_variable(name) &&
           !name.ends_with("_VISIBLE_DEVICES") &&
           !is_one_of("MASTER_* PATH PMI* SBATCH_* SLURM* SRUN_* TMPDIR", name);
  };
  std::vector<Node> entries;
  for (auto at = before.rbegin(); at != before.rend() && is_quiet(**at); ++at) {
    const std::vector<const ShellWord*> words = (*at)->assignments();
    if ((*at)->program() != "export" || (*at)->only()->words.size() != 2 || words.empty() ||
        !can_move(words[0])) {
      continue;
    }
    const std::string name = assigned_name(*words[0]);
    Node& entry = entries.emplace_back(
        scalar(script.at(words[0]->offset), words[0]->text.substr(name.size() + 1)));
    entry.key = name;
    entry.key_location = entry.location;
    handover.add_exported(name);
    *at = nullptr;
  }
  std::erase(before, nullptr);
  if (entries.empty()) return;
  Node env = map_at(entries.back().location);
  env.children.assign(entries.rbegin(), entries.rend());
  put(job, "env", std::move(env));
}

std::string place_workdir(Statements& before, const std::optional<Option>& chdir, Node& job,
                          Handover& handover, Script& script) {
  const auto moves = [](const Statement* statement) { return statement->calls("cd pushd popd"); };
  std::optional<Option> start = chdir;
  if (start && start->text().find_first_of("$~") != std::string::npos) {
    script.leave_out(start->where, "sbatch expands neither variables nor ~ in a directive");
    start.reset();
  }
  auto first = std::ranges::find_if(before, moves);
  const auto directory = [&] { return first != before.end() ? directory_of(**first) : nullptr; };
  if (!start && directory() != nullptr &&
      is_one_of("$SLURM_SUBMIT_DIR ${SLURM_SUBMIT_DIR} .", directory()->text)) {
    before.erase(first);
    first = std::ranges::find_if(before, moves);
  }
  if (!start && directory() != nullptr && std::none_of(first + 1, before.end(), moves) &&
      directory()->text.find_first_of("$`*?") == std::string::npos && directory()->text != "-" &&
      std::all_of(before.begin(), first, [](const Statement* one) { return one->is_inert(); })) {
    start = {directory()->text, script.at(directory()->offset)};
    before.erase(first);
    first = before.end();
  }
  if (first == before.end()) {
    if (start) put(job, "workdir", start->where, start->text());
    return "";
  }
  // `setup` itself starts at the default, beside the job file.
  put(job, "workdir", script.at((*first)->offset),
      "${" + handover.evaluate_once("$PWD", "WORKDIR") + ":-.}");
  return start ? fmt::format("cd {} || exit", spec::quote_for_bash(start->text())) : "";
}

}  // namespace sgang::import::sbatch
