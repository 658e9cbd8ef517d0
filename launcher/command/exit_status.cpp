#include "launcher/command/exit_status.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "base/text.h"
#include "launcher/command/launchers.h"
#include "launcher/command/shell_commands.h"
#include "launcher/command/shell_words.h"

namespace sgang::spec {
namespace {

// Which of a pipeline's crashes count. The values are what sgang_note is given.
enum class Counts : char {
  all = 'a',
  hidden = 'h',  // the script looks at the status, so only those that leave it at 0
  none = 'n',
};

// sgang_note follows a pipeline, and returns its status. It gets a letter for each command:
//   p  a program
//   t  one under timeout, for which 124 is no crash
//   w  one whose reader may leave, at which Python ends with 1 or 120
//   -  anything else
// Its last argument is there to keep $_. A subshell cannot set its parent's variable, so it leaves
// the first crash in the pipe at descriptor 193.
constexpr std::string_view note_functions =
    R"sh(sgang_keep() { sgang_failed=${sgang_failed:-$1 ${BASH_LINENO[1]}}; local first=; )sh"
    R"sh(((!sgang_shares)) || { IFS= read -ru 193 first; )sh"
    R"sh(echo "${first:-$sgang_failed}" >>/dev/fd/193; } || :; } 2>/dev/null; )sh"
    R"sh(sgang_note() { sgang_pipe=("$?" "${PIPESTATUS[@]}"); local i; )sh"
    R"sh(case ${sgang_counts:-$1}${sgang_pipe[0]} in a*|h0) )sh"
    R"sh(for ((i = 1; i <= ${#2} && ${#2} < ${#sgang_pipe[@]}; i++)); do )sh"
    R"sh(case ${2:i-1:1}:${sgang_pipe[i]} in -:*|?:0|?:141|t:124|w:1|w:120) ;; )sh"
    R"sh(*) sgang_keep "${sgang_pipe[i]}";; esac; done;; esac; )sh"
    R"sh(return "${sgang_pipe[0]}"; } 2>/dev/null; )sh";

// In place of `wait`. sgang_jobs has, for each program in the background, its shell and letter.
// A signal that the script traps ends a wait early, with 128 and its number.
constexpr std::string_view wait_function =
    R"sh(sgang_jobs=(); sgang_wait() { local id last=0 ids=("$@"); )sh"
    R"sh((($#)) || for id in "${!sgang_jobs[@]}"; do )sh"
    R"sh([[ ${sgang_jobs[id]} != "$BASHPID"? ]] || ids+=("$id"); done; )sh"
    R"sh(for id in ${ids[@]+"${ids[@]}"}; do wait "$id" && last=0 || last=$?; )sh"
    R"sh([[ $id =~ ^[0-9]+$ ]] || continue; )sh"
    R"sh(if ((last > 128)) && kill -0 "$id" 2>/dev/null; then return "$last"; fi; )sh"
    R"sh(case ${sgang_counts-}:${sgang_jobs[id]-}:$last in ?:*|::*|*:0|*t:124) ;; )sh"
    R"sh(*:129|*:130|*:138|*:140|*:143) [[ $(trap) ]] || sgang_keep "$last";; )sh"
    R"sh(*) sgang_keep "$last";; esac; unset "sgang_jobs[$id]"; done; )sh"
    R"sh((($#)) || { wait; return; }; return "$last"; }; )sh";

// sgang_end gives the script's status, and sgang_exit stands in place of `exit`.
constexpr std::string_view end_functions =
    R"sh(sgang_end() { local last=${1-$?}; [[ $last == 0 && $BASHPID == "$$" ]] || return "$last"; )sh"
    R"sh([[ $sgang_failed ]] || ((!sgang_shares)) || IFS= read -ru 193 sgang_failed 2>/dev/null; )sh"
    R"sh([[ $sgang_failed ]] || return 0; )sh"
    R"sh(echo "a program exited with ${sgang_failed% *} at line ${sgang_failed#* } of the )sh"
    R"sh(script, and the script went on; write '|| true' after one that may fail" >&2; )sh"
    R"sh(return "${sgang_failed% *}"; }; sgang_exit() { sgang_end "$@" && :; exit; }; )sh";

// After a command it keeps `set -e` and an ERR trap from acting twice, and changes no variable.
constexpr std::string_view quietly = " && case 0 in esac";

// Around a number, it stands for what an outer shell expands, which may be any text.
constexpr char placeholder = '\1';
constexpr int deepest_shell = 4;

struct Setting {
  enum class Kind : uint8_t {
    script,
    hook,
    child,  // a shell that a script starts and then goes on, whose status must stay as it is
    eval,
  };
  Kind kind = Kind::script;
  Counts counts = Counts::all;
  int depth = 0;
};

std::string check_script(const std::string& script, Setting setting);
std::string check_call(const std::vector<std::string>& words, const ShellCall& call,
                       Setting setting);

// "-eu" has the flag e with the sign '-'.
bool has_flag(std::string_view word, char sign, char flag) {
  return word.size() > 1 && word[0] == sign && word[1] != '-' && word.find(flag) != word.npos;
}

bool has_flag(const ShellCommand& command, char flag) {
  return std::ranges::any_of(command.words,
                             [&](const auto& word) { return has_flag(word.text, '-', flag); });
}

bool starts_with_one_of(std::string_view names, const Pipeline* pipeline) {
  return pipeline != nullptr && is_one_of(names, pipeline->commands.front().program());
}

bool is_search(const ShellCommand& command) {
  return is_one_of("egrep fgrep grep rg", command.program());
}

bool leaves_early(const ShellCommand& reader) {
  return reader.program() == "head" ||
         (is_search(reader) && (has_flag(reader, 'q') || has_flag(reader, 'm')));
}

// Not one that `echo` prints, or whose text `xargs` fills in.
std::optional<ShellCall> started_shell(const std::vector<std::string>& words) {
  const auto call = find_shell_call(words);
  if (!call) return call;
  const size_t first = behind_wrappers(words);
  if (first > call->shell) return std::nullopt;
  const bool starts =
      first == call->shell || find_launcher(words) ||
      is_one_of("unwrap intercept", words[first + 1]) ||
      is_one_of("apptainer docker enroot podman singularity", program_name(words[first]));
  return starts ? call : std::nullopt;
}

class StatusChecker {
 public:
  StatusChecker(const std::string& script, Setting setting) : script_(script), setting_(setting) {}

  std::string run() {
    const ShellScript parsed = parse_script(script_);
    if (!parsed.understood) return script_;
    // The first pass only learns what the whole script does.
    for (int pass = 0; pass < 2; ++pass) {
      known_ = std::exchange(learnt_, {});
      state_ = {};
      check_list(parsed.body, {.counts = setting_.counts, .last = true});
    }
    if (state_.notes == 0) return script_;

    std::string result = preamble();
    size_t copied = 0;
    for (const auto& [offset, edit] : state_.edits) {
      result.append(script_, copied, offset - copied).append(edit.text);
      copied = offset + edit.replaces;
    }
    result.append(script_, copied);
    return owns_status() ? fmt::format("{}\n\nsgang_end{}", result, quietly) : result;
  }

 private:
  using Kind = ShellCommand::Kind;
  using Next = Pipeline::Next;

  struct Edit {
    std::string text;
    size_t replaces = 0;
  };
  struct Facts {
    size_t last_program = 0;  // its offset
    bool waits = false;
    bool traps = false;         // with a command that signals
    bool manages_jobs = false;  // it ends them, or looks at their status
    bool shares_all_functions = false;
    std::set<std::string, std::less<>> shared_functions;  // other shells run them, without ours
    std::map<std::string, bool, std::less<>> functions;   // whether each may start a program
    std::set<std::string> used;  // names that stand anywhere but in what is printed or assigned to
  };
  struct State {
    std::multimap<size_t, Edit> edits;  // those at one offset in the order in which they were added
    size_t notes = 0;
    size_t starts = 0;  // of anything but a utility
    bool in_subshells = false;
    bool follows_jobs = false;
    bool lenient = false;        // set +e
    bool lenient_pipes = false;  // set +o pipefail
    bool exports_all = false;    // set -a
  };
  struct Position {
    Counts counts = Counts::all;
    bool last = false;  // its status is the script's
    bool subshell = false;
    bool background = false;
    bool chained = false;  // after "&&" or "||"
  };

  bool owns_status() const {
    return setting_.kind == Setting::Kind::script || setting_.kind == Setting::Kind::hook;
  }

  std::string preamble() const {
    if (setting_.kind == Setting::Kind::eval) return "";
    const bool opens = owns_status() && state_.in_subshells;
    return fmt::format("{}{}{}{}sgang_failed= sgang_shares={:d}; ", note_functions,
                       state_.follows_jobs ? wait_function : "", owns_status() ? end_functions : "",
                       opens ? "command exec 193<<<'' || :; " : "", opens || !owns_status());
  }

  Edit& insert(size_t offset, std::string text = "", size_t replaces = 0) {
    return state_.edits.emplace(offset, Edit{std::move(text), replaces})->second;
  }
  void replace(const ShellWord& word, std::string text) {
    insert(word.offset, std::move(text), word.end - word.offset);
  }
  void count_note(bool in_subshell) {
    ++state_.notes;
    state_.in_subshells |= in_subshell;
  }

  std::string_view text_of(const Pipeline& pipeline) const {
    return std::string_view(script_).substr(pipeline.offset(), pipeline.end() - pipeline.offset());
  }

  // Whether it does more with `variable` than print it.
  bool acts_on(std::string_view variable, const Pipeline* pipeline) const {
    if (pipeline == nullptr || starts_with_one_of("echo printf", pipeline)) return false;
    if (const ShellCommand& first = pipeline->commands.front();
        first.words.empty() && first.prefix.size() == 1 && first.prefix[0].text.ends_with("=$?")) {
      const std::string& assignment = first.prefix[0].text;
      return variable == "$?" && known_.used.contains(assignment.substr(0, assignment.find('=')));
    }
    const std::string_view text = text_of(*pipeline);
    return text.substr(0, text.find_first_of(";\n")).find(variable) != text.npos;
  }

  // Decides which crashes in `pipeline` count, from what the script itself does about its failure.
  Counts counts_of(const Pipeline& pipeline, const Pipeline* after) const {
    const bool alternative = pipeline.next == Next::on_failure;
    const bool ignores = starts_with_one_of(": true", after);
    const bool passes_on =
        starts_with_one_of("exit return", after) && !after->commands[0].has_word("0");
    // `if x | grep -q y` asks about the text alone.
    const bool asks =
        (pipeline.tested || (alternative && !passes_on)) && is_search(pipeline.commands.back());
    if (asks || (alternative && ignores) || acts_on("PIPESTATUS", after)) return Counts::none;
    const bool retries = pipeline.next == Next::on_success &&
                         starts_with_one_of("break continue exit return", after);
    const bool looks = !passes_on && (alternative || ignores || acts_on("$?", after));
    return pipeline.tested || retries || looks ? Counts::hidden : Counts::all;
  }

  void check_list(const std::vector<Pipeline>& list, const Position& outer) {
    const bool follows_jobs = known_.waits && !known_.manages_jobs;
    std::vector<Position> positions(list.size(), outer);
    for (size_t i = list.size(); i-- > 0;) {
      const Pipeline* const after = i + 1 < list.size() ? &list[i + 1] : nullptr;
      const auto chains = [&](size_t at) {
        return list[at].next == Next::on_success || list[at].next == Next::on_failure;
      };
      Position& here = positions[i];
      if (after != nullptr && list[i].next == Next::on_success) {
        here = positions[i + 1];
      } else if (after != nullptr && chains(i)) {
        here.background = positions[i + 1].background;
        here.last = false;
      } else {
        here.background |= list[i].next == Next::background;
        here.last &= after == nullptr && !here.background;
      }
      here.chained = i > 0 && chains(i - 1);
      here.subshell |= here.background;
      here.counts = here.background && !follows_jobs
                        ? Counts::none
                        : std::max(here.counts, counts_of(list[i], after));
    }
    for (size_t i = 0; i < list.size(); ++i) check_pipeline(list[i], positions[i]);
  }

  void check_pipeline(const Pipeline& pipeline, Position position) {
    const bool piped = pipeline.commands.size() > 1;
    if (state_.lenient) position.counts = std::max(position.counts, Counts::hidden);
    if (piped && state_.lenient_pipes) position.counts = Counts::none;
    Edit& opening = insert(pipeline.offset());
    std::string letters;
    for (const ShellCommand& command : pipeline.commands) {
      Position inner = position;
      inner.subshell |= piped || command.kind == Kind::subshell;
      inner.last &= !piped && pipeline.next == Next::sequence;
      check_command(command, inner);
      letters += letter_of(command, pipeline, position);
    }
    if (letters.find_first_not_of('-') == letters.npos || position.counts == Counts::none ||
        (!piped && (position.last || position.counts == Counts::hidden))) {
      return;
    }
    if (pipeline.next == Next::background) {
      if (!piped && !position.chained) return follow_job(pipeline, letters);
      // $! would be another process than the one that a trap means to signal.
      if (known_.traps) return;
    }
    add_note(pipeline, position, letters, opening);
  }

  void follow_job(const Pipeline& pipeline, const std::string& letter) {
    if (setting_.kind == Setting::Kind::eval) return;
    insert(pipeline.separator_end, fmt::format(" sgang_jobs[$!]=${{BASHPID}}{};", letter));
    state_.follows_jobs = true;
    count_note(false);
  }

  void add_note(const Pipeline& pipeline, const Position& position, const std::string& letters,
                Edit& opening) {
    std::string note = fmt::format("sgang_note {} {} \"$_\"{}", static_cast<char>(position.counts),
                                   letters, quietly);
    const bool restores = letters.size() > 1 && reads_pipe_status_;
    for (size_t i = 1; restores && i <= letters.size(); ++i) {
      note += fmt::format("{} (exit \"${{sgang_pipe[{}]}}\"){}", i == 1 ? ";" : " |", i,
                          i == letters.size() ? quietly : "");
    }
    if (text_of(pipeline).find(placeholder) == std::string::npos) {
      opening.text = " { ";
      insert(pipeline.end(), "; " + note + "; }");
      return count_note(position.subshell);
    }
    // It may turn out to be several commands, or none, so nothing can be put around it.
    const bool may_be_other = position.chained || text_of(pipeline).front() == placeholder;
    if (pipeline.next != Next::sequence || pipeline.tested || restores || has_documents_ ||
        (letters.size() == 1 && may_be_other)) {
      return;
    }
    const size_t next = script_.find_first_not_of(" \t", pipeline.end());
    insert(pipeline.end(), (next != script_.npos && script_[next] == ';' ? "; " : "\n") + note);
    count_note(position.subshell);
  }

  char letter_of(const ShellCommand& command, const Pipeline& pipeline, const Position& position) {
    std::vector<std::string> words = command.texts();
    if (command.program().empty() || known_.functions.contains(words[0]) ||
        learnt_.functions.contains(words[0])) {
      return '-';
    }
    if (words[0].starts_with(placeholder)) words[0] = "$command";
    const Purpose purpose = purpose_of(words);
    if (purpose == Purpose::utility) return '-';
    ++state_.starts;
    if (purpose != Purpose::snippet) learnt_.last_program = command.offset;
    // Before the script's last program, a pipe that keeps no log shows what a probe has found.
    const bool logs = std::ranges::any_of(
        pipeline.commands, [](const ShellCommand& one) { return one.program() == "tee"; });
    const bool heads_pipe =
        pipeline.commands.size() > 1 && &command == pipeline.commands.data() &&
        (logs || command.offset >= known_.last_program ||
         !is_one_of("egrep grep head tail", pipeline.commands.back().program()));
    // A command that we do not know is taken for a probe, unless the script is there to run it.
    const bool is_the_work = purpose == Purpose::unknown && setting_.kind != Setting::Kind::hook &&
                             (position.background || command.offset == known_.last_program);
    if (purpose != Purpose::program && !heads_pipe && !is_the_work) return '-';
    if (&command != &pipeline.commands.back() &&
        (leaves_early(*(&command + 1)) || leaves_early(pipeline.commands.back()))) {
      return 'w';
    }
    return command.has_word("timeout") ? 't' : 'p';
  }

  void learn_names(const ShellCommand& command) {
    const auto learn = [&](const std::string& text) {
      for (std::string& name : names_within(text)) learnt_.used.insert(std::move(name));
    };
    for (const ShellWord& word : command.prefix) learn(word.text.substr(word.text.find('=') + 1));
    if (is_one_of("echo printf", command.program())) return;
    for (const ShellWord& word : command.words) learn(word.text);
  }

  void check_command(const ShellCommand& command, Position position) {
    learn_names(command);
    if (command.kind == Kind::simple) return check_simple(command, position);
    position.last = false;
    if (command.kind != Kind::function) return check_list(command.body, position);
    if (command.words.empty()) return;
    const std::string& name = command.words[0].text;
    const bool shared = state_.exports_all || prints_functions_ || known_.shares_all_functions ||
                        known_.shared_functions.contains(name);
    const size_t starts = state_.starts;
    const bool outer = std::exchange(untouched_, untouched_ || shared);
    check_list(command.body, {.counts = untouched_ ? Counts::none : Counts::all, .subshell = true});
    untouched_ = outer;
    learnt_.functions[name] = state_.starts > starts;
  }

  void check_simple(const ShellCommand& command, const Position& position) {
    if (command.words.empty()) return;
    const std::vector<std::string> words = command.texts();
    const std::string& name = words[0];
    if (name == "set") follow_options(words);
    if (is_one_of("declare export typeset", name) && has_flag(command, 'f')) {
      learnt_.shared_functions.insert(words.begin(), words.end());
      learnt_.shares_all_functions |= words.back().starts_with('-');
    }
    learnt_.manages_jobs |= is_one_of("disown kill killall pkill", name);
    learnt_.traps |= name == "trap" && words.size() > 1 && words[1].find("kill") != name.npos;
    if (name == "wait") {
      learnt_.waits = true;
      learnt_.manages_jobs |=
          words.size() > 1 && (position.counts != Counts::all || words[1].starts_with('-'));
    }
    if (known_.functions.contains(name) || learnt_.functions.contains(name)) {
      return check_call_of_function(command, position);
    }
    if (untouched_) return;
    if (name == "exit" && owns_status() && command.prefix.empty()) {
      replace(command.words[0], "sgang_exit");
    } else if (name == "wait") {
      if (!known_.manages_jobs && setting_.kind != Setting::Kind::eval) {
        replace(command.words[0], "sgang_wait");
        state_.follows_jobs = true;
        state_.in_subshells |= position.subshell;
      }
    } else if (position.counts != Counts::none && setting_.depth < deepest_shell) {
      check_inner_script(command, words, position);
    }
  }

  // What a function's crashes count for depends on where it is called.
  void check_call_of_function(const ShellCommand& command, const Position& position) {
    const auto function = known_.functions.find(command.words[0].text);
    if (!(function != known_.functions.end() ? function->second
                                             : learnt_.functions[command.words[0].text])) {
      return;
    }
    ++state_.starts;
    if (position.counts == Counts::all || untouched_) return;
    insert(command.offset, fmt::format("sgang_counts={} ", static_cast<char>(position.counts)));
  }

  void follow_options(const std::vector<std::string>& words) {
    for (size_t i = 1; i < words.size() && words[i] != "--"; ++i) {
      const auto follow = [&](std::string_view option, char flag, bool& value, char sign) {
        if (words[i] == option) value = words[i - 1].starts_with(sign);
        if (has_flag(words[i], '-', flag) || has_flag(words[i], '+', flag)) {
          value = words[i].starts_with(sign);
        }
      };
      follow("errexit", 'e', state_.lenient, '+');
      follow("allexport", 'a', state_.exports_all, '-');
      if (words[i] == "pipefail") state_.lenient_pipes = words[i - 1].starts_with('+');
    }
  }

  // Adds the checks to the SCRIPT of `bash -c SCRIPT` or `eval SCRIPT`.
  void check_inner_script(const ShellCommand& command, std::vector<std::string> words,
                          const Position& position) {
    const bool evaluates = words.size() == 2 && words[0] == "eval";
    const auto call = evaluates ? ShellCall{0, 1} : started_shell(words);
    if (!call) return;
    const ShellWord& word = command.words[call->script];
    const std::vector<std::string_view> expansions = word.expansion_texts();
    const bool is_bash = evaluates || program_name(words[call->shell]) == "bash";
    // The hand-over to bash quotes the text once more, which a value's own quotes would break.
    if (word.text.find(placeholder) != std::string::npos || (!is_bash && !expansions.empty()))
      return;
    std::string& inner = words[call->script];
    inner.clear();
    size_t copied = 0;
    for (size_t i = 0; i < expansions.size(); ++i) {
      if (expansions[i].starts_with("$'") || expansions[i].find('@') != std::string::npos) return;
      const auto [start, length] = word.expansions[i];
      inner +=
          fmt::format("{0}{1}{2}{1}", word.text.substr(copied, start - copied), placeholder, i);
      copied = start + length;
    }
    inner.append(word.text, copied);

    const bool ends_script = position.last && owns_status() && !evaluates;
    const Setting setting{evaluates     ? Setting::Kind::eval
                          : ends_script ? Setting::Kind::script
                                        : Setting::Kind::child,
                          position.counts, setting_.depth + 1};
    const std::string checked =
        evaluates ? check_script(inner, setting) : check_call(words, *call, setting);
    if (checked == inner) return;
    std::string quoted;
    bool is_number = false;
    for (const std::string& part : split(checked, placeholder)) {
      quoted += is_number ? fmt::format("\"{}\"", expansions.at(to_number<size_t>(part).value()))
                          : quote_for_bash(part);
      is_number = !is_number;
    }
    replace(word, quoted);
    count_note(!ends_script);
  }

  const std::string& script_;
  Setting setting_;
  bool reads_pipe_status_ = script_.find("PIPESTATUS") != std::string::npos;
  bool has_documents_ = script_.find("<<") != std::string::npos;
  bool prints_functions_ = script_.find("(declare -f") != std::string::npos ||
                           script_.find("(typeset -f") != std::string::npos;
  bool untouched_ = false;  // in a shared function
  Facts known_;
  Facts learnt_;
  State state_;
};

// The checks need bash. So an sh that is another shell hands over to it, with its own `echo`, and
// where there is no bash it runs the script as that was written.
std::string handing_to_bash(const std::string& checked, const std::string& plain) {
  return fmt::format(
      "sgang_script={}; [ -z \"${{BASH_VERSION-}}\" ] || {{ eval \"$sgang_script\"; exit; }}; "
      "! command -v bash >/dev/null || "
      "exec bash -O xpg_echo \"-c$(printf %s \"$-\" | tr -cd aefuvx)\" -- \"$sgang_script\" \"$0\" "
      "\"$@\"; {}",
      quote_for_bash(checked), plain);
}

std::string check_call(const std::vector<std::string>& words, const ShellCall& call,
                       Setting setting) {
  const std::string& script = words[call.script];
  std::string checked = check_script(script, setting);
  if (checked == script || program_name(words[call.shell]) == "bash") return checked;
  return handing_to_bash(checked, script);
}

std::string check_script(const std::string& script, Setting setting) {
  return StatusChecker(script, setting).run();
}

}  // namespace

std::string with_status_checks(const std::string& script, bool is_hook) {
  return check_script(script, {is_hook ? Setting::Kind::hook : Setting::Kind::script});
}

std::vector<std::string> checked_shell_call(std::vector<std::string> words, bool in_image) {
  const auto call = find_shell_call(words);
  if (!call) return words;
  const std::string plain = words[call->script];
  std::string script = started_shell(words) ? check_call(words, *call, {}) : plain;
  const bool may_be_sh = in_image && call->shell == 0 && words[0] == "bash" && script != plain;
  if (script.size() > longest_argument && program_name(words[call->shell]) != "bash") {
    // It could not be handed over in one piece either.
    words[call->shell] = "bash";
    script = check_call(words, *call, {});
  }
  if (script.size() <= longest_argument && !may_be_sh) {
    words[call->script] = std::move(script);
    return words;
  }

  std::vector<std::string> parts;
  const auto pass = [&](const std::string& text) {
    std::string whole;
    for (size_t at = 0; at < text.size(); at += longest_argument) {
      parts.push_back(text.substr(at, longest_argument));
      whole += fmt::format("${{{}}}", parts.size());
    }
    return whole;
  };
  const auto run = [&](const std::string& whole) {
    return fmt::format("eval \"shift {}; {}\"", parts.size(), whole);
  };
  const std::string for_bash = pass(script);
  if (may_be_sh) {
    const std::string for_sh = pass(plain);
    words[call->script] = fmt::format("if [ -n \"${{BASH_VERSION-}}\" ]; then {}; else {}; fi",
                                      run(for_bash), run(for_sh));
  } else {
    words[call->script] = run(for_bash);
  }
  // After the script comes the shell's name for itself, and then come its arguments.
  if (call->script + 1 == words.size()) words.push_back(words[call->shell]);
  words.insert(words.begin() + static_cast<std::ptrdiff_t>(call->script + 2), parts.begin(),
               parts.end());
  return words;
}

}  // namespace sgang::spec
