#include "launcher/import/sbatch/step_command.h"

#include <algorithm>

#include "base/text.h"

namespace sgang::import::sbatch {
namespace {

constexpr std::string_view of_each_task = "SLURM_PROCID SLURM_LOCALID SLURM_NODEID SLURMD_NODENAME";

bool differs_in_a_task(std::string_view name) {
  return is_one_of(of_each_task, name) || is_one_of(
                                              "BASHPID CUDA_VISIBLE_DEVICES EPOCH* HOSTNAME PPID "
                                              "RANDOM ROCR_VISIBLE_DEVICES SECONDS "
                                              "SLURM_GPUS SLURM_GPUS_ON_NODE SRANDOM",
                                              name);
}

class StepCommand {
 public:
  StepCommand(const Step& step, Handover& handover, Script& script)
      : step_(step), handover_(handover), script_(script), where_(script.at(step.offset)) {}

  std::string of(const Step::Part& part) {
    const size_t arguments_end = step_.command->words.back().end;
    for (const ShellCommand& command : step_.line->commands) {
      const bool is_srun = &command == step_.command;
      for (const ShellWord& word : command.prefix) {
        if (is_srun && is_one_of("SLURM_* SRUN_*", assigned_name(word))) {
          script_.leave_out(where_,
                            fmt::format("{} no longer reaches srun; give its option under srun",
                                        assigned_name(word)));
        }
        fix(word);
      }
      for (const ShellWord& word : command.words) {
        const bool is_ours = word.offset >= part.offset && word.end <= part.end;
        if (!is_srun || word.offset < step_.offset || is_ours) fix(word);
      }
      for (const auto& [how, target] : command.redirections) {
        if (is_srun && target.offset > step_.offset && target.offset < part.offset) {
          script_.leave_out(where_, "a redirection among srun's options; write it at the end");
        } else {
          redirect(how, target);
        }
      }
      if (std::less<>()(step_.command, &command)) filter(command);
    }
    const bool alone = step_.is_at_top() && step_.line == step_.statement->lines.data();
    const size_t start = alone ? step_.statement->offset : step_.line->offset();
    return edited(start, step_.offset) + part.start + edited(part.offset, part.end) +
           edited(arguments_end, step_.line->end()) + document();
  }

 private:
  struct Edit {
    size_t length = 0;
    std::string text;
  };

  void fix(const ShellWord& word) {
    for (const auto& [offset, text, quoted] : expansions_of(script_, word)) {
      if (text.starts_with("$'") || (!text.starts_with('$') && !text.starts_with('`'))) continue;
      const Names names = names_in(text);
      NameSet used = names.expanded;
      if (text.starts_with("$((")) used.insert(names.bare.begin(), names.bare.end());
      const auto differing = std::ranges::find_if(used, differs_in_a_task);
      const bool runs = !spec::substituted_script(text).empty() || text == "$$" ||
                        text.find("$(", 1) != text.npos;
      if (differing == used.end() && !runs) continue;
      if (!runs && is_one_of(of_each_task, *differing)) {
        script_.warn(script_.at(offset),
                     fmt::format("the batch shell fills in ${0} once, so every task gets the first "
                                 "node's; for each its own, write ${0} in command",
                                 *differing));
      }
      const std::string name =
          handover_.evaluate_once(std::string(text), runs ? "VALUE" : *differing);
      edits_[offset] = {text.size(), "${" + name + "}"};
    }
  }

  void empty_once(const ShellWord& file) {
    if (!file.text.starts_with("/dev/")) handover_.run_once(": > " + edited(file.offset, file.end));
  }

  void redirect(const std::string& how, const ShellWord& target) {
    if (is_one_of("<< <<-", how)) {
      has_document_ = true;
      return;
    }
    fix(target);
    if (!is_one_of("> &>", how) || target.text.starts_with("/dev/") ||
        target.text.starts_with(">(")) {
      return;
    }
    edits_[script_.text().rfind('>', target.offset - 1)] = {1, ">>"};
    empty_once(target);
  }

  void filter(const ShellCommand& command) {
    if (!is_one_of("cat cut egrep grep sed tee tr ts", command.program())) {
      script_.leave_out(where_, "what follows the pipe gets one rank's output, and no longer all");
    }
    if (command.program() != "tee" || command.has_word("-a* --append")) return;
    edits_[command.words[0].end] = {0, " -a"};
    for (size_t i = 1; i < command.words.size(); ++i) {
      if (!command.words[i].text.starts_with('-')) empty_once(command.words[i]);
    }
  }

  std::string document() {
    if (!has_document_) return "";
    const size_t start =
        std::min(script_.text().find('\n', step_.line->end()), step_.statement->end);
    if (!step_.is_at_top()) return "";
    std::string text = script_.text(start, step_.statement->end);
    if (text.find_first_of("$`") != text.npos) {
      script_.warn(where_, "each rank now expands the here-document for itself");
    }
    return text;
  }

  std::string edited(size_t offset, size_t end) const {
    std::string text;
    for (auto edit = edits_.lower_bound(offset); edit != edits_.end() && edit->first < end;
         ++edit) {
      text += script_.text(offset, edit->first) + edit->second.text;
      offset = edit->first + edit->second.length;
    }
    return text + script_.text(offset, end);
  }

  const Step& step_;
  Handover& handover_;
  Script& script_;
  Location where_;
  std::map<size_t, Edit> edits_;  // by offset
  bool has_document_ = false;
};

}  // namespace

std::string command_of(const Step& step, const Step::Part& part, Handover& handover,
                       Script& script) {
  return StepCommand(step, handover, script).of(part);
}

}  // namespace sgang::import::sbatch
