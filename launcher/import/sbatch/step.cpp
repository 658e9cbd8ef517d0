#include "launcher/import/sbatch/step.h"

#include <algorithm>

#include "base/text.h"
#include "launcher/command/shell_commands.h"
#include "launcher/command/srun_arguments.h"
#include "launcher/import/sbatch/names.h"

namespace sgang::import::sbatch {
namespace {

class StepReader {
 public:
  StepReader(Step step, const Script& script, Values& values)
      : step_(std::move(step)), script_(script), values_(values) {}

  std::optional<Step> read() {
    const std::vector<ShellWord>& words = step_.command->words;
    const size_t first = spec::behind_wrappers(step_.command->texts());
    if (first >= words.size()) return std::nullopt;
    add(words[first]);
    const std::string program(spec::program_name(arguments_.empty() ? "" : arguments_[0]));
    if (!is_one_of("srun sgang", program)) return std::nullopt;
    for (size_t i = first + 1; i < words.size(); ++i) add(words[i]);
    at_ = 1;
    if (program == "sgang" && (at_ == arguments_.size() || arguments_[at_++] != "run")) {
      return std::nullopt;
    }
    step_.offset = words[first].offset;
    for (; at_ < arguments_.size(); ++at_) read_part();
    if (step_.parts.empty()) return std::nullopt;
    return std::move(step_);
  }

 private:
  void add(const ShellWord& word) {
    for (std::string& argument : values_.arguments(word)) {
      arguments_.push_back(std::move(argument));
      sources_.push_back(&word);
    }
  }

  // A variable in this place holds either more options or the program.
  bool holds_unknown_options(const std::string& argument) const {
    const Words pieces = pieces_of(argument);
    if (pieces.size() != 3 || !pieces[0].empty()) return false;
    return std::ranges::any_of(names_in(pieces[1]).expanded, [&](const std::string& name) {
      const std::string text = lower(name);
      return values_.may_hold_options(name) ||
             is_one_of("args flags options opts", text.substr(text.rfind('_') + 1));
    });
  }

  void read_options(Step::Part& part) {
    static const Words more{"container-env",  "container-image",   "container-mounts",
                            "container-name", "container-workdir", "container-save",
                            "framework",      "sgang-framework",   "sgang-job"};
    while (at_ < arguments_.size()) {
      const size_t start = at_;
      try {
        for (auto& [name, value] : spec::read_srun_arguments(arguments_, at_, more)) {
          part.options[name == "cpu_bind" ? "cpu-bind" : name] = {std::move(value),
                                                                  script_.at(step_.offset)};
        }
      } catch (const InputError& error) {
        step_.problems.emplace_back(error.what());
        continue;
      }
      if (at_ + 1 < arguments_.size() && holds_unknown_options(arguments_[at_])) {
        step_.problems.push_back(fmt::format("only the running script knows the options in {}",
                                             pieces_of(arguments_[at_++])[1]));
      }
      if (at_ == start) break;
    }
    if (at_ < arguments_.size() && arguments_[at_] == "--") ++at_;
  }

  // Leaves `at_` at the ":" that ends it.
  void read_part() {
    Step::Part part;
    read_options(part);
    for (; at_ < arguments_.size() && arguments_[at_] != ":"; ++at_) {
      const ShellWord* const source = sources_[at_];
      if (part.end == 0 && source == sources_[at_ - 1]) {
        part.start += as_shell_word(arguments_[at_]) + ' ';
      } else {
        if (part.end == 0) part.offset = source->offset;
        part.end = source->end;
      }
      part.words.push_back(arguments_[at_]);
    }
    // Without a program, a part runs that of the next.
    if (part.words.empty() && at_ == arguments_.size()) return;
    step_.parts.push_back(std::move(part));
  }

  Step step_;
  const Script& script_;
  Values& values_;
  Words arguments_;
  std::vector<const ShellWord*> sources_;  // of each
  size_t at_ = 0;
};

}  // namespace

std::optional<Option> take(Options& options, const std::string& name) {
  auto entry = options.extract(name);
  return entry ? std::optional(std::move(entry.mapped())) : std::nullopt;
}

bool Step::is_at_top() const {
  return !std::less<>()(line, statement->lines.data()) &&
         !std::less<>()(&statement->lines.back(), line);
}

bool Step::runs_program() const {
  const Words& words = parts.back().words;
  return !is_settled(words[0]) || spec::purpose_of(words) != spec::Purpose::utility;
}

std::vector<Step> steps_in(const Statement& statement, const Script& script, Values& values) {
  std::vector<Step> steps;
  spec::for_each_command(statement.lines, [&](const ShellCommand& command, const Pipeline& line) {
    if (command.program().empty()) return;
    auto step = StepReader({&statement, &line, &command}, script, values).read();
    if (step && !step->parts.back().words.empty()) steps.push_back(*std::move(step));
  });
  return steps;
}

}  // namespace sgang::import::sbatch
