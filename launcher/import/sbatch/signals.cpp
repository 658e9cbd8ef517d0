#include "launcher/import/sbatch/signals.h"

#include <algorithm>

#include "base/text.h"
#include "launcher/job/job_spec.h"
#include "launcher/jobfile/keys/secret_keys.h"

namespace sgang::import::sbatch {
namespace {

constexpr int requeues_for_a_trap = 10;

// Without "SIG". A number becomes its name, if a job file may have that signal.
std::string signal_name(std::string_view text) {
  for (const auto& [name, number] : spec::warning_signals()) {
    if (to_number<int>(text) == number) return name;
  }
  const std::string name = spec::as_variable_name(text);
  return name.starts_with("SIG") ? name.substr(3) : name;
}

struct Handler {
  bool requeues = false;
  std::string passes_on;  // the signal that it sends
  bool does_more = false;
};

std::string signal_sent_by(const ShellCommand& command) {
  const Words words = command.texts();
  for (size_t i = 1; i < words.size(); ++i) {
    const std::string& word = words[i];
    if (is_one_of("-s -n --signal", word) && i + 1 < words.size()) return signal_name(words[i + 1]);
    if (word.starts_with("--signal=")) return signal_name(word.substr(9));
    if (command.program() == "kill" && word.starts_with('-')) return signal_name(word.substr(1));
  }
  return "TERM";
}

class Traps {
 public:
  explicit Traps(Script& script) : script_(script) {
    for (const Statement& statement : script.statements()) {
      const ShellCommand& first = statement.lines[0].commands[0];
      if (statement.is_function() && !first.words.empty()) {
        functions_[first.words[0].text] = handler_of(first.body);
      }
    }
  }

  // False if the statement is none of this class's business.
  bool take(const Statement& statement) {
    if (statement.program() != "trap") {
      if (!statement.calls("trap") || statement.is_function()) return false;
      script_.leave_out(statement, "a trap inside a block would not outlast its shell");
      return true;
    }
    Words words = statement.only()->texts();
    std::erase(words, "--");
    if (words.size() < 3) return false;
    const Words signals(words.begin() + 2, words.end());
    const auto has = [&](std::string_view names) {
      return std::ranges::any_of(signals, [&](const std::string& signal) {
        return is_one_of(names, signal == "0" ? "EXIT" : signal_name(signal));
      });
    };
    const Handler handler = handler_of(spec::parse_script(words[1]).body);
    if (has("EXIT") && !handler.requeues) {
      on_exit.push_back(&statement);
    } else if (has("EXIT ERR DEBUG RETURN") || (handler.does_more && words[1] != "-")) {
      script_.leave_out(statement,
                        "no shell of the script's runs beside the ranks; have the program "
                        "handle restart.signal, or clean up in teardown");
      add(handler, statement);
    } else {
      script_.warn(statement,
                   handler.requeues
                       ? fmt::format("sgang requeues the job at its time limit, up to {} "
                                     "times: see restart.requeue",
                                     requeues_for_a_trap)
                       : "sgang passes restart.signal on to the ranks itself");
      add(handler, statement);
    }
    return true;
  }

  Statements on_exit;
  Handler all;
  Location where;  // of the last for a signal

 private:
  void add(const Handler& handler, const Statement& statement) {
    all.requeues |= handler.requeues;
    if (all.passes_on.empty() || all.passes_on == "TERM") all.passes_on = handler.passes_on;
    where = script_.at(statement.offset);
  }

  Handler handler_of(const std::vector<Pipeline>& body) const {
    Handler handler;
    spec::for_each_command(body, [&](const ShellCommand& command, const Pipeline&) {
      const std::string_view program = command.program();
      if (const auto called = functions_.find(program); called != functions_.end()) {
        handler.requeues |= called->second.requeues;
        handler.does_more |= called->second.does_more;
        if (!called->second.passes_on.empty()) handler.passes_on = called->second.passes_on;
      } else if (requeues(command)) {
        handler.requeues = true;
      } else if (is_one_of("kill scancel", program)) {
        const std::string sent = signal_sent_by(command);
        if (spec::warning_signals().contains(sent)) handler.passes_on = sent;
      } else if (!program.empty()) {
        handler.does_more |= !is_one_of(
            ": [ [[ date echo exit local printf return sleep test trap true wait", program);
      }
    });
    return handler;
  }

  Script& script_;
  std::map<std::string, Handler, std::less<>> functions_;
};

}  // namespace

Statements place_signals(Launch& launch, const std::optional<Option>& warning, Node& job,
                         Script& script) {
  Traps traps(script);
  for (Statements* list : {&launch.before, &launch.own, &launch.after}) {
    std::erase_if(*list, [&](const Statement* statement) {
      const bool in_command = list == &launch.own && statement->program() != "trap";
      return !in_command && traps.take(*statement);
    });
  }
  if (traps.all.requeues) put(job, "restart.requeue", traps.where, requeues_for_a_trap);
  std::string signal = traps.all.passes_on;
  if (warning) {
    // [R:][B:]SIGNAL[@SECONDS]
    const std::string text = warning->text();
    const size_t colon = text.rfind(':');
    const size_t at = text.find('@');
    const std::string asked = signal_name(text.substr(colon + 1, at - colon - 1));
    const bool for_shell =
        colon != text.npos && lower(text.substr(0, colon)).find('b') != text.npos;
    const auto seconds = at == text.npos ? 60 : to_number<int>(text.substr(at + 1));
    if (!for_shell || traps.where.line == 0) signal = asked;
    if (!seconds || *seconds <= 0 ||
        (!signal.empty() && !spec::warning_signals().contains(signal))) {
      script.leave_out(warning->where,
                       "restart.signal must be HUP, INT, TERM, URG, USR1 or USR2, "
                       "and restart.grace a number of seconds");
      return traps.on_exit;
    }
    put(job, "restart.grace", warning->where, spec::format_duration(spec::Seconds(*seconds)));
  }
  if (!signal.empty()) put(job, "restart.signal", warning ? warning->where : traps.where, signal);
  return traps.on_exit;
}

}  // namespace sgang::import::sbatch
