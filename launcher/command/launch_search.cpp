#include "launcher/command/launch_search.h"

#include <algorithm>
#include <ranges>

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "launcher/command/shell_commands.h"
#include "launcher/command/shell_values.h"
#include "launcher/command/srun_arguments.h"

namespace sgang::spec {
namespace {

constexpr std::string_view shells = "bash dash ksh sh zsh";
constexpr std::string_view foreign_containers =
    "apptainer ch-run docker enroot podman shifter singularity";
constexpr std::string_view rank_variables =
    "RANK LOCAL_RANK SGANG_RANK SGANG_LOCAL_RANK SLURM_LOCALID OMPI_COMM_WORLD_*";

std::vector<std::string> words_from(const std::vector<std::string>& words, size_t first) {
  return {words.begin() + static_cast<std::ptrdiff_t>(std::min(first, words.size())), words.end()};
}

bool is_shell_script(std::string_view text) {
  if (!text.starts_with("#!")) return text.find('\0') == text.npos;
  const std::vector<std::string> names = names_within(std::string(text.substr(0, text.find('\n'))));
  // pip starts a Python program this way where its interpreter's path is long.
  return text.find("\n'''exec'") == text.npos &&
         std::ranges::any_of(names, [](const auto& name) { return is_one_of(shells, name); });
}

bool names_launcher(const std::string& value) {
  return std::ranges::any_of(split(value, ' '), [](const std::string& word) {
    return is_one_of(launcher_programs, program_name(word)) ||
           word.starts_with("torch.distributed.");
  });
}

class LaunchSearch {
 public:
  explicit LaunchSearch(SearchSetting setting)
      : read_(std::move(setting.read)),
        setting_{std::move(setting.environment), [this](const auto& path) { return read(path); }},
        values_(setting_.environment, setting.complete) {}

  Launches run(const Command& command) {
    if (command.script.empty()) {
      search_words(command.arguments, {.direct = true, .literal = true});
    } else {
      search_script(command.script, true);
    }
    const auto is_given = [&](const std::string& name) { return !assigned_.contains(name); };
    found_.optional |= !uncalled_.empty();
    found_.tests_rank = std::ranges::any_of(tested_, is_given);
    found_.reads_rank = std::ranges::any_of(read_ranks_, is_given);
    found_.starts_srun |= srun_in_file_ && !found_.optional;
    return std::move(found_);
  }

 private:
  struct How {
    bool direct = false;
    bool literal = false;
    bool prefixed = false;  // as by `exec` or `env`
  };
  // What a part of a script starts.
  struct Work {
    bool launcher = false;
    bool program = false;
    bool surely = false;  // it starts a launcher, whichever way its conditions go
  };

  std::optional<std::string> read(const std::string& path) {
    const auto [entry, fresh] = files_.try_emplace(directory_ / path);
    if (fresh && read_) entry->second = read_(entry->first);
    return entry->second;
  }

  bool search_script(const std::string& text, bool own_line = false) {
    constexpr int deepest = 8;
    // Scripts that call each other could multiply the work.
    if (depth_ > deepest || (depth_ > 0 && text.size() > allowance_)) return false;
    if (depth_++ > 0) allowance_ -= text.size();
    LaunchingScript script{text};
    const Work work = search_list(parse_script(text).body, script, own_line);
    --depth_;
    found_.optional |= work.launcher && !work.surely && work.program;
    started_program_ = work.program;
    if (script.launches.empty()) return false;
    found_.scripts.push_back(std::move(script));
    return true;
  }

  // `is_choice` is for the body of an `if` or a `case`.
  Work search_list(const std::vector<Pipeline>& body, LaunchingScript& script, bool own_line,
                   bool is_choice = false) {
    std::vector<Work> branches(1);
    for (size_t i = 0; i < body.size(); ++i) {
      if (i > 0 && starts_branch(script.text, body[i - 1], body[i])) branches.emplace_back();
      const bool chained = i > 0 && is_chained(body[i - 1]);
      conditions_ += chained ? 1 : 0;
      for (const ShellCommand& command : body[i].commands) {
        const Work work = search_command(command, script, own_line);
        branches.back().launcher |= work.launcher;
        branches.back().surely |= work.surely && !chained;
        branches.back().program |= work.program && !body[i].tested;
        const bool leaves = command.program() == "exit" && !chained && conditions_ > 0;
        found_.optional |= leaves && branches.back().program && !branches.back().launcher;
      }
      conditions_ -= chained ? 1 : 0;
    }
    const auto has_only_program = [](const Work& branch) {
      return branch.program && !branch.launcher;
    };
    Work all{std::ranges::any_of(branches, &Work::launcher),
             std::ranges::any_of(branches, &Work::program),
             std::ranges::all_of(branches, &Work::surely)};
    found_.optional |= all.launcher && std::ranges::any_of(branches, has_only_program);
    if (is_choice) {
      // What stands in a launcher's own branch is part of that launch.
      all.program = std::ranges::any_of(branches, has_only_program);
      all.surely &= branches.size() > 1;
    }
    return all;
  }

  // `cd a && N=4 && torchrun` is a sequence. Only a test makes what follows a choice.
  static bool is_chained(const Pipeline& before) {
    return before.next == Pipeline::Next::on_failure ||
           (before.next == Pipeline::Next::on_success &&
            is_one_of("[ [[ (( test", before.commands.back().program()));
  }

  Work search_command(const ShellCommand& command, LaunchingScript& script, bool own_line) {
    const std::string_view text = std::string_view(script.text).substr(command.offset);
    if (is_one_of("[ [[ (( test", command.program()) || text.starts_with("case "))
      note_tests(command);
    if (command.kind != ShellCommand::Kind::simple) {
      const bool function = command.kind == ShellCommand::Kind::function && !command.words.empty();
      if (text.starts_with("for ") && !command.words.empty()) values_.forget(command.words[0].text);
      const int chooses = text.starts_with('(') || text.starts_with('{') ? 0 : 1;
      const ShellValues::Arguments outer =
          function ? std::exchange(values_.arguments, {}) : ShellValues::Arguments{};
      conditions_ += chooses;
      const Work work = search_list(command.body, script, own_line,
                                    text.starts_with("if") || text.starts_with("case"));
      conditions_ -= chooses;
      if (!function) return work;
      values_.arguments = outer;
      if (work.launcher) uncalled_.insert(command.words[0].text);
      if (work.launcher) functions_[command.words[0].text] = work;
      return {};
    }

    bool launches = false;
    std::vector<std::string> words;
    for (const auto* list : {&command.prefix, &command.words}) {
      for (const ShellWord& word : *list) {
        for (const std::string_view expansion : word.expansion_texts()) {
          launches |= search_script(std::string(substituted_script(expansion)));
          for (std::string& name : names_within(std::string(expansion))) {
            if (is_one_of(rank_variables, name) || is_one_of("SLURM_PROCID SLURM_NODEID", name))
              read_ranks_.insert(std::move(name));
          }
        }
        if (list == &command.prefix) assign(word);
      }
    }
    for (const ShellWord& word : command.words)
      std::ranges::move(values_.expand(word, script.text), std::back_inserter(words));
    const std::vector<std::string> written = command.texts();
    if (const auto function = functions_.find(words.empty() ? "" : words[0]);
        function != functions_.end()) {
      uncalled_.erase(function->first);
      return function->second;
    }
    changes_path_ |=
        !words.empty() && is_one_of(". source conda mamba micromamba module ml spack", words[0]);
    if (!words.empty() && follow_builtin(command, words)) words.clear();
    launches |= search_words(words, {own_line && find_launcher(written), words == written,
                                     std::ranges::any_of(command.prefix, [](auto& word) {
                                       return word.text.find('=') == std::string::npos;
                                     })});
    if (launches) script.launches.insert(command.offset);
    const bool program = !launches && purpose_of(words) == Purpose::program;
    found_.optional |= program && std::ranges::count(command.prefix, "exec", &ShellWord::text) > 0;
    return {launches, program, launches};
  }

  void note_tests(const ShellCommand& command) {
    for (const ShellWord& word : command.words) {
      if (word.expansions.empty() && !word.text.starts_with("((")) continue;
      for (std::string& name : names_within(word.text)) {
        if (is_one_of(rank_variables, name)) tested_.insert(std::move(name));
      }
    }
  }

  void assign(const ShellWord& word) {
    const std::string name = word.text.substr(0, word.text.find_first_of("+="));
    const bool had_launcher = conditions_ > 0 && launcher_variables_.contains(name);
    if (!had_launcher && !values_.assign(word)) return;
    assigned_.insert(name);
    changes_path_ |= name == "PATH";
    found_.hides_hook |= name == "PYTHONPATH" && word.text.find(name, 1) == std::string::npos;
    if (had_launcher) {
      found_.optional |=
          word.text[name.size()] == '=' && !names_launcher(word.text.substr(name.size() + 1));
      setting_.environment[name] += " $MORE";
    } else if (conditions_ == 0) {
      if (names_launcher(word.text.substr(word.text.find('=') + 1)))
        launcher_variables_.insert(name);
    } else if (names_launcher(word.text.substr(word.text.find('=') + 1))) {
      launcher_variables_.insert(name);
      found_.optional = true;
    } else {
      values_.forget(name);
    }
  }

  // True if that is all that the command does.
  bool follow_builtin(const ShellCommand& command, const std::vector<std::string>& words) {
    const std::string& program = words[0];
    if (is_one_of("declare export local readonly", program)) {
      for (const ShellWord& word : command.words) assign(word);
    } else if (is_one_of("read unset", program)) {
      for (const std::string& name : words_from(words, 1)) values_.forget(name);
      found_.hides_hook |= command.has_word("PYTHONPATH");
    } else if (program == "shift" || (program == "set" && command.has_word("--"))) {
      values_.arguments.words.reset();
    } else if (is_one_of("cd pushd", program)) {
      if (words.size() == 2 && words[1].find_first_of("$`") == std::string::npos)
        directory_ = (directory_ / words[1]).lexically_normal();
    } else {
      return false;
    }
    return true;
  }

  bool search_words(const std::vector<std::string>& all, How how) {
    const size_t first = behind_wrappers(all);
    if (first == all.size()) return false;
    const std::vector<std::string> words = words_from(all, first);
    const std::string_view program = program_name(words[0]);
    const size_t before = found_.all.size();
    how.direct &= first == 0;
    if (auto launcher = find_launcher(words, setting_)) {
      if (!launcher->only_prints())
        add(*std::move(launcher), words[0], first > 0 || how.prefixed, how);
    } else if (program == "srun") {
      if (!needs_own_step(words)) return false;
      found_.starts_srun |= depth_ <= 1 && files_.empty();
      srun_in_file_ |= conditions_ == 0;
    } else if (program == "eval") {
      search_script(join(words_from(words, 1), " "));
    } else if (const auto call = find_shell_call(words); call && call->shell == 0) {
      const std::string name = call->script + 1 < words.size() ? words[call->script + 1] : "";
      search_with({name, words_from(words, call->script + 2)}, words[call->script]);
    } else {
      search_file(words);
      if (found_.all.size() == before) search_behind_unknown_wrapper(words);
    }
    if (found_.all.size() == before) return false;
    const bool in_container = std::ranges::any_of(
        all | std::views::take(first + 1),
        [](const std::string& word) { return is_one_of(foreign_containers, program_name(word)); });
    // The words up to a launcher's own options.
    const auto lead = all | std::views::take(first + found_.all.back().launcher.words);
    found_.hides_hook |= in_container || std::ranges::any_of(lead, [](const std::string& word) {
                           return is_one_of("PYTHONPATH* -i -I -E -S --ignore-environment", word);
                         });
    for (FoundLaunch& one : found_.all | std::views::drop(before)) {
      const bool has_hook = one.launcher.kind != Launcher::Kind::mpirun && !found_.hides_hook;
      one.may_escape = !one.direct && !has_hook && (one.may_escape || in_container);
    }
    return true;
  }

  // A stand-in catches a launcher that is called by its name. bash's function does that only for
  // one that starts a command, and PATH only while nothing is put before the stand-ins.
  void add(Launcher launcher, const std::string& program, bool wrapped, How how) {
    const bool by_name = is_one_of(launcher_programs, program);
    found_.all.push_back({std::move(launcher), how.direct, how.literal, conditions_ > 0,
                          !by_name || (wrapped && changes_path_)});
  }

  void search_with(ShellValues::Arguments arguments, const std::string& text) {
    std::swap(values_.arguments, arguments);
    search_script(text);
    values_.arguments = std::move(arguments);
  }

  void search_file(const std::vector<std::string>& words) {
    const bool sourced = is_one_of(". source", words[0]);
    size_t at = 0;
    if (sourced || is_one_of(shells, program_name(words[0]))) {
      for (at = 1; at < words.size() && words[at].find_first_of("-+") == 0; ++at) {
        if (words[at].ends_with('o')) ++at;
      }
    }
    if (at >= words.size()) return;
    std::optional<std::string> text;
    std::string path = words[at];
    if (at > 0 || path.find('/') != path.npos) text = read(path);
    if (at == 0 && !text && path.ends_with(".sh")) {
      for (const std::string& folder : split(value_of(setting_.environment, "PATH"), ':')) {
        if (!text) text = read(path = fs::path(folder) / words[0]);
      }
    }
    if (!text || (at == 0 && !is_shell_script(*text))) return;
    const fs::path outer = directory_;
    if (sourced && at + 1 == words.size()) {
      const bool sets_up = is_one_of("activate* conda.sh profile* .bash*", program_name(path));
      found_.sources_program |= !search_script(*text) && started_program_ && !sets_up;
    } else {
      search_with({path, words_from(words, at + 1)}, *text);
    }
    if (!sourced) directory_ = outer;
  }

  // As in `with-logging torchrun --nnodes 2 a.py`, but not `train --launcher deepspeed -v a`.
  void search_behind_unknown_wrapper(const std::vector<std::string>& words) {
    constexpr size_t farthest = 32;
    if (purpose_of(words) == Purpose::utility) return;
    for (size_t at = 1; at < std::min(words.size(), farthest); ++at) {
      const std::string& before = words[at - 1];
      const bool is_value =
          before.starts_with('-') && before != "--" && before.find('=') == before.npos;
      if (is_value) continue;
      auto launcher = find_launcher(words_from(words, at), setting_);
      if (!launcher || launcher->options.empty() || !launcher->error.empty() ||
          launcher->only_prints())
        continue;
      // A Python program may well have an argument "deepspeed" or "mpirun".
      if (launcher->runs_per_node() || !program_name(words[0]).starts_with("python"))
        return add(*std::move(launcher), words[at], true, {});
    }
  }

  FileReader read_;
  LauncherSetting setting_;
  ShellValues values_;
  Launches found_;
  fs::path directory_;
  std::map<fs::path, std::optional<std::string>> files_;
  int depth_ = 0;
  int conditions_ = 0;  // that the present command lies under
  size_t allowance_ = size_t{1} << 20;
  std::set<std::string> launcher_variables_;
  bool changes_path_ = false;
  bool started_program_ = false;  // the script that was searched last
  bool srun_in_file_ = false;
  std::map<std::string, Work> functions_;  // those that start a launcher
  std::set<std::string> uncalled_;         // of those
  std::set<std::string> read_ranks_;
  std::set<std::string> tested_;
  std::set<std::string> assigned_;
};

}  // namespace

bool Launches::all_direct() const { return std::ranges::all_of(all, &FoundLaunch::direct); }

const FoundLaunch& Launches::largest() const {
  return *std::ranges::max_element(all, {}, [](const FoundLaunch& one) {
    const Launcher& launcher = one.launcher;
    return std::max<int64_t>(launcher.ranks,
                             int64_t{std::max({launcher.nodes, launcher.most_nodes, 1})} *
                                 std::max(launcher.per_node, 1));
  });
}

Launches find_launches(const Command& command, SearchSetting setting) {
  return LaunchSearch(std::move(setting)).run(command);
}

bool needs_own_step(const std::vector<std::string>& words) {
  size_t at = 1;
  try {
    const SlurmOptions options = read_srun_arguments(words, at);
    return at < words.size() &&
           std::ranges::none_of(
               options,
               [](const SlurmOption& option) { return is_one_of("overlap jobid", option.name); });
  } catch (const InputError&) {
    return false;  // srun will say what is wrong
  }
}

}  // namespace sgang::spec
