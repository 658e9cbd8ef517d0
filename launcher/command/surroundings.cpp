#include "launcher/command/surroundings.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <set>
#include <span>

#include "base/text.h"
#include "launcher/command/shell_commands.h"

namespace sgang::spec {
namespace {

// They set up the shell or print, so it does no harm that every rank runs them.
constexpr std::string_view repeatable =
    "basename bc cat cut date df dirname du egrep expr free getconf getent grep head hostname "
    "fi_info ibdev2netdev ibstat ibstatus ibv_devices ibv_devinfo id jq ldconfig ldd locale ls "
    "lsb_release lsblk lscpu lsmod lspci ucx_info ml module nproc nvidia-smi "
    "ompi_info printenv ps readlink realpath rocm-smi rocminfo seq shuf sinfo sleep squeue tail tr "
    "ts uname uniq uptime uuidgen wc which whoami";
// These treat each line alone, so filtering each rank's output equals filtering all of it.
constexpr std::string_view line_filters = "awk cat cut egrep grep sed tee tr ts";
// The output of these differs from rank to rank.
constexpr std::string_view unsteady_commands = "date hostname mktemp shuf uuidgen";
constexpr std::string_view unsteady_variables = "BASHPID EPOCHREALTIME EPOCHSECONDS RANDOM SRANDOM";
constexpr std::string_view unsteady_python =
    "bind datetime gethostname getpid random secrets tempfile time urandom uuid";

// As `import torch; print(torch.__version__)`.
bool only_prints(std::string python) {
  std::ranges::replace(python, '\n', ';');
  return std::ranges::all_of(split(python, ';'), [](const std::string& part) {
    const std::string_view statement = trim(part);
    return statement.empty() || statement.starts_with("import ") ||
           statement.starts_with("from ") || statement.starts_with("print(") ||
           statement.starts_with("assert ");
  });
}

bool only_reads(const std::vector<std::string>& words, bool substituted) {
  const std::string_view program = program_name(words[0]);
  const auto has = [&](std::string_view names) {
    return std::ranges::any_of(words, [&](const auto& word) { return is_one_of(names, word); });
  };
  const auto has_option = [&](char letter, std::string_view name) {
    return std::ranges::any_of(words, [&](const std::string& word) {
      return word.starts_with(name) ||
             (word.starts_with('-') && !word.starts_with("--") && word.find(letter) != word.npos);
    });
  };
  if (is_one_of("shuf sort", program)) return !has_option('o', "--output");
  if (is_builtin(program) || is_one_of(repeatable, program)) return true;
  if (words.size() == 2 && is_one_of("--version -V", words[1])) return true;
  if (words.size() == 2 && words[1] == "-v" && is_one_of("cc clang g++ gcc", program)) return true;
  if (program == "mkdir") return has_option('p', "--parents");
  if (program == "sed") return !has_option('i', "--in-place");
  if (program == "awk") return !has("-i");
  if (program == "tee") return !has("-a --append") || words.size() == 2;
  if (program == "find") return !has("-delete -exec -execdir -fprint");
  if (program == "scontrol") return has("show");
  if (program == "poetry") return has("info show");
  if (program == "git") {
    return has("describe diff log ls-files rev-list rev-parse show status --show-current --get");
  }
  if (is_one_of("conda mamba micromamba spack pyenv deactivate", program)) {
    return !has("clean create install remove run update");
  }
  const bool python = program.starts_with("python");
  if (program.starts_with("pip") || (python && words.size() > 2 && words[2] == "pip")) {
    return has("list freeze show");
  }
  if (!python || !has("-c")) return false;
  // A substitution that prints nothing is there for its side effects.
  const std::string text = join(words, " ");
  if (substituted) return text.find("print") != text.npos || text.find("stdout") != text.npos;
  return words.size() == 3 && only_prints(words[2]);
}

bool filters_each_line(const std::vector<std::string>& words) {
  const std::string_view program = program_name(words[0]);
  if (program == "grep" && std::ranges::count(words, "-c") > 0) return false;
  const std::vector<std::string> names = names_within(join(words, " "));
  const auto spans_lines = [](const std::string& name) { return is_one_of("END NR", name); };
  return is_one_of(line_filters, program) &&
         (program != "awk" || std::ranges::none_of(names, spans_lines));
}

// These only set up the shell.
bool prints_nothing(const std::vector<std::string>& words) {
  const std::string second = words.size() > 1 ? words[1] : "";
  if (is_one_of(". source", words[0]))
    return is_one_of("activate conda.sh profile", program_name(second));
  if (is_one_of("conda mamba micromamba module", words[0]))
    return is_one_of("activate add load purge use", second);
  return is_one_of(": cd export mkdir set true ulimit umask unset", words[0]);
}

class LauncherScript {
 public:
  LauncherScript(const LaunchingScript& script, const Variables& env, AlsoHarmful also)
      : script_(script), also_(also) {
    for (const auto& [name, value] : env) exported_.insert(name);
  }

  const std::string& harm() const { return harm_; }

  // Returns what makes its output differ between the ranks, if anything does.
  std::string check(std::string_view script, bool substituted = false) {
    constexpr int deepest = 8;
    if (script.empty() || depth_ > deepest) return "";
    ++depth_;
    const bool outer = launched_;
    std::string source;
    for_each_command(parse_script(script).body,
                     [&](const ShellCommand& command, const Pipeline& line) {
                       if (&command == line.commands.data()) launched_ = false;
                       std::string own = check_command(command, substituted);
                       if (!own.empty()) source = std::move(own);
                     });
    launched_ = outer;
    --depth_;
    return source;
  }

 private:
  std::string check_command(const ShellCommand& command, bool substituted) {
    if (command.kind == ShellCommand::Kind::function && !command.words.empty()) {
      functions_.insert(command.words[0].text);
    }
    const bool launches = depth_ == 1 && script_.launches.contains(command.offset);
    check_writes(command, launches);
    std::vector<std::string> words;
    if (command.kind == ShellCommand::Kind::simple) words = command.texts();
    words = without_wrappers(words);
    std::string source = check_values(command, find_launcher(words));
    launched_ |= launches;
    launched_once_ |= launches;
    if (launches || words.empty()) return source;

    const std::string_view program = words[0].starts_with("((") ? "((" : program_name(words[0]);
    if (substituted && is_one_of(unsteady_commands, program)) return std::string(program);
    const bool harmless = launched_ ? filters_each_line(words)
                                    : program == "((" || functions_.contains(program) ||
                                          only_reads(words, substituted);
    // What follows the launcher would not wait for the other ranks.
    const bool unseen = substituted || (!launched_once_ && prints_nothing(words));
    if (!harmless || (also_.printing && !unseen))
      note(fmt::format("{} would run in every rank, and not once", quote(program)));
    if (program == "set") exports_all_ |= command.has_word("-a allexport");
    if (program == "trap" && words.size() > 2 && !words[1].starts_with('-')) check(words[1]);
    // `eval "$(tool init)"` sets up the shell.
    if (program == "eval" && words.size() > 1 && substituted_script(words[1]).empty()) {
      check(join(words, " ").substr(words[0].size()));
    }
    if (program.starts_with("python")) {
      for (const std::string& name : names_within(join(words, " "))) {
        if (is_one_of(unsteady_python, name)) return name;
      }
    }
    return source;
  }

  // A value that differs between the ranks may be printed, or kept in the shell's own variable.
  std::string check_values(const ShellCommand& command, const std::optional<Launcher>& launcher) {
    const std::string_view program = command.program();
    const bool declares = is_one_of("declare export local readonly", program);
    std::string printed;
    const auto look_at = [&](const ShellWord& word, bool assigns, bool counts) {
      const std::string name = word.text.substr(0, word.text.find_first_of("+[="));
      std::string source = source_of(word);
      if (program == "export" || (declares && command.has_word("-x"))) {
        exported_.insert(name);
        if (name == word.text && differing_.contains(name)) source = differing_[name];
      }
      // It does no harm if these variables differ between the ranks.
      const bool is_private = name.ends_with("_CACHE_DIR") || name.ends_with("_DEBUG_FILE");
      if (source.empty() || is_private) return;
      if (assigns && !exports_all_ && !exported_.contains(name)) {
        differing_[name] = source;
      } else if (counts) {
        note(fmt::format("each rank would get its own value from {}", quote(source)));
      } else {
        printed = source;
      }
    };
    for (const ShellWord& word : command.prefix) look_at(word, command.words.empty(), true);
    for (const ShellWord& word : command.words) {
      look_at(word, declares,
              launcher ? passes_on(*launcher, word)
                       : !is_one_of("echo printf", program) && !is_one_of(repeatable, program));
    }
    for (const auto& [how, target] : command.redirections) look_at(target, false, how != "<<<");
    return printed;
  }

  // Not the options about rendezvous, which sgang drops.
  static bool passes_on(const Launcher& launcher, const ShellWord& word) {
    return std::ranges::count(launcher.target, word.text) > 0 ||
           std::ranges::any_of(launcher.environment, [&](const auto& variable) {
             return !variable.second.empty() && word.text.ends_with(variable.second);
           });
  }

  std::string source_of(const ShellWord& word) {
    std::string source;
    for (const std::string_view text : word.expansion_texts()) {
      if (const std::string_view script = substituted_script(text); !script.empty()) {
        if (std::string own = check(script, true); !own.empty()) source = std::move(own);
        continue;
      }
      if (text.starts_with("$'")) continue;
      if (text == "$$") source = text;
      // Also those within ${A:-...} and $((...)).
      const bool runs = text.find("$(", 1) != text.npos;
      for (const std::string& name : names_within(std::string(text))) {
        const bool of_node =
            also_.across_nodes && is_one_of("HOSTNAME SLURMD_NODENAME SGANG_NODE_ADDR", name);
        if (of_node || is_one_of(unsteady_variables, name)) source = "$" + name;
        if (runs && is_one_of(unsteady_commands, name)) source = name;
        if (differing_.contains(name)) source = differing_[name];
      }
    }
    return source;
  }

  // Ranks may add to one log, but each would empty a file that it opens anew.
  void check_writes(const ShellCommand& command, bool launches) {
    const auto is_shared = [](const ShellWord& file) {
      const bool own = std::ranges::any_of(file.expansion_texts(), [](std::string_view text) {
        return text.find("RANK") != text.npos || text.find("PROCID") != text.npos ||
               text.starts_with(">(");
      });
      return !own && !file.text.starts_with("/dev/");
    };
    const auto note_file = [&](const ShellWord& file) {
      note(fmt::format("every rank would write {} anew", quote(file.text)));
    };
    const bool is_log = launched_ || command.kind != ShellCommand::Kind::simple ||
                        command.words.empty() || launches;
    for (const auto& [how, target] : command.redirections) {
      const bool names_file =
          how == ">&" && target.text.find_first_not_of("0123456789-") != std::string::npos;
      if ((names_file || is_one_of("> >| &>", how)) && is_shared(target)) note_file(target);
      if (is_one_of(">> &>>", how) && is_shared(target) && !is_log) {
        note(fmt::format("every rank would add to {}", quote(target.text)));
      }
    }
    if (command.program() != "tee" || command.has_word("-a --append")) return;
    for (const ShellWord& word : std::span(command.words).subspan(1)) {
      if (!word.text.starts_with('-') && is_shared(word)) note_file(word);
    }
  }

  void note(std::string harm) {
    if (harm_.empty()) harm_ = std::move(harm);
  }

  const LaunchingScript& script_;
  AlsoHarmful also_;
  std::string harm_;
  int depth_ = 0;
  bool launched_ = false;       // the pipeline so far has a launcher
  bool launched_once_ = false;  // and so has the script
  bool exports_all_ = false;
  std::set<std::string, std::less<>> functions_;
  std::set<std::string> exported_{"MASTER_ADDR", "MASTER_PORT", "TMPDIR"};
  std::map<std::string, std::string> differing_;  // variables, and where their values came from
};

}  // namespace

std::string harm_in_every_rank(const LaunchingScript& script, const Variables& env,
                               AlsoHarmful also) {
  LauncherScript judge(script, env, also);
  judge.check(script.text);
  return judge.harm();
}

}  // namespace sgang::spec
