#include "launcher/import/sbatch/launch.h"

#include <algorithm>
#include <array>
#include <span>

#include "base/text.h"
#include "launcher/command/shell_commands.h"
#include "launcher/import/sbatch/names.h"

namespace sgang::import::sbatch {
namespace {

using Next = Pipeline::Next;

constexpr int endless_retries = 1'000'000;

// What a statement starts.
struct Work {
  const Statement* statement = nullptr;
  std::vector<Step> steps;
  bool program = false;
  bool launcher = false;
  bool trains = false;       // by its script's name
  bool hidden_step = false;  // in a string for `eval` or bash, or in a function that it calls

  bool has_job_step() const { return std::ranges::any_of(steps, &Step::runs_program); }
};

// Of `for i in 1 2 3`, `{1..3}` or `$(seq 3)`.
std::optional<int> turns_of(const ShellCommand& loop) {
  if (loop.words.size() < 3) return std::nullopt;
  const std::string& first = loop.words[2].text;
  if (loop.words.size() > 3 && first.find_first_of("${") == first.npos) {
    return static_cast<int>(loop.words.size()) - 2;
  }
  for (const std::string_view start : {"{1..", "$(seq 1 ", "$(seq "}) {
    if (!first.starts_with(start)) continue;
    return to_number<int>(first.substr(start.size(), first.size() - start.size() - 1));
  }
  return std::nullopt;
}

class LaunchFinder {
 public:
  LaunchFinder(Script& script, Values& values, bool heterogeneous)
      : script_(script), heterogeneous_(heterogeneous) {
    bool ended = false;
    for (const Statement& statement : script.statements()) {
      if (ended) {
        script.warn(statement, "the script has ended before this line");
        continue;
      }
      all_.push_back(work_of(statement, values));
      values.follow(statement);
      launch_.has_launcher |= all_.back().launcher;
      const ShellCommand* const only = statement.only();
      ended =
          statement.program() == "exit" ||
          (!statement.program().empty() && !only->prefix.empty() && only->prefix[0].text == "exec");
    }
  }

  Launch find() {
    const size_t main = choose();
    const bool has_step = !all_[main].steps.empty();
    const size_t first = has_step ? first_step(main) : first_program(main);
    const size_t next = has_step ? take_steps(first, main) : take_own(first, main);
    // Backwards, to know if the script waits for each.
    bool awaited = false;
    for (size_t i = first; i-- > 0;) {
      awaited |= all_[i].statement->calls("wait");
      if (can_stay(all_[i], awaited, "setup")) launch_.before.push_back(all_[i].statement);
    }
    std::ranges::reverse(launch_.before);
    for (size_t i = next; i < all_.size(); ++i) {
      if (can_stay(all_[i], true, "teardown")) launch_.after.push_back(all_[i].statement);
    }
    return std::move(launch_);
  }

 private:
  Work work_of(const Statement& statement, Values& values) {
    Work work{&statement, steps_in(statement, script_, values)};
    spec::for_each_command(statement.lines, [&](const ShellCommand& command, const Pipeline&) {
      if (command.program().empty()) return;
      if (const auto called = functions_.find(command.words[0].text); called != functions_.end()) {
        work.program |= called->second.program;
        work.launcher |= called->second.launcher;
        work.hidden_step |= called->second.hidden_step;
        return;
      }
      const spec::Purpose purpose = spec::purpose_of(command.texts());
      if (purpose == spec::Purpose::utility) return;
      work.program |= purpose == spec::Purpose::program;
      const bool takes_script = is_one_of("bash eval sh", command.program());
      for (const ShellWord& word : command.words) {
        for (const std::string& argument : values.arguments(word)) {
          for (const std::string& part : split(argument, ' ')) {
            const std::string_view name = spec::program_name(part);
            work.hidden_step |= takes_script && name == "srun";
            work.launcher |= is_one_of(
                "accelerate deepspeed horovodrun mpiexec* mpirun torch.distributed.* torchrun",
                name);
            work.trains |= (name.ends_with(".py") || name.ends_with(".sh")) &&
                           (name.find("train") != name.npos || name.find("tune") != name.npos);
          }
        }
      }
    });
    if (statement.is_function() && !statement.lines[0].commands[0].words.empty()) {
      functions_[statement.lines[0].commands[0].words[0].text] = {
          .program = work.program,
          .launcher = work.launcher,
          .hidden_step = work.hidden_step || work.has_job_step()};
      work.program = work.launcher = false;
    }
    return work;
  }

  size_t choose() const {
    const auto is_parallel = [](const Work& work) {
      return work.has_job_step() || (work.launcher && !work.hidden_step);
    };
    const std::array<std::function<bool(const Work&)>, 5> in_turn{
        [&](const Work& work) { return is_parallel(work) && work.trains; }, is_parallel,
        [](const Work& work) { return work.program && work.steps.empty(); },
        [](const Work& work) { return !work.steps.empty(); },
        [](const Work& work) {
          return !work.statement->is_function() && work.statement->assignments().empty() &&
                 !is_one_of(". cd conda exit module set source trap ulimit wait",
                            work.statement->program());
        }};
    for (const auto& fits : in_turn) {
      for (size_t i = all_.size(); i-- > 0;) {
        if (fits(all_[i])) return i;
      }
    }
    script_.at_line(1).refuse("this script starts no program");
  }

  bool is_component(size_t index) const {
    const Work& work = all_[index];
    return heterogeneous_ && work.steps.size() == 1 && work.steps[0].is_at_top() &&
           work.steps[0].parts[0].options.contains("het-group");
  }

  size_t first_step(size_t main) const {
    while (main > 0 && is_component(main) && is_component(main - 1) &&
           all_[main - 1].statement->in_background()) {
      --main;
    }
    return main;
  }

  // The programs that follow one another stay together, in one shell.
  size_t first_program(size_t main) const {
    size_t first = main;
    for (size_t i = main; i-- > 0;) {
      if (!all_[i].steps.empty() || all_[i].hidden_step) break;
      if (all_[i].program || all_[i].launcher) first = i;
    }
    return first;
  }

  size_t take_own(size_t first, size_t main) {
    for (size_t i = first; i < all_.size(); ++i) {
      const Work& work = all_[i];
      if (work.hidden_step || !work.steps.empty()) {
        script_.leave_out(*work.statement,
                          i == main ? "this srun is inside a string; write it as a command"
                                    : "this srun follows a program that runs without one, and a "
                                      "job file's command cannot start steps");
      }
      if (i == main || (!work.hidden_step && work.steps.empty())) {
        launch_.own.push_back(work.statement);
      }
    }
    return all_.size();
  }

  size_t take_steps(size_t first, size_t last) {
    while (last + 1 < all_.size() && is_component(last) && is_component(last + 1) &&
           all_[last].statement->in_background()) {
      ++last;
    }
    for (size_t i = first; i <= last; ++i) take_step(all_[i]);
    const bool waits = std::ranges::any_of(launch_.steps, [](const Step& step) {
      return step.is_at_top() && step.statement->in_background();
    });
    return waits ? past_wait(last + 1) : last + 1;
  }

  void take_step(const Work& work) {
    const Statement& statement = *work.statement;
    const auto found = std::ranges::find_if(work.steps, &Step::runs_program);
    const Step& step =
        launch_.steps.emplace_back(found != work.steps.end() ? *found : work.steps[0]);
    launch_.step_has_launcher |= work.launcher;
    for (const std::string& problem : step.problems) {
      script_.leave_out(script_.at(step.offset), problem);
    }
    if (!step.is_at_top()) {
      launch_.retries = retries_of(work, step);
      if (launch_.retries) return;
      return script_.leave_out(statement,
                               "a job file has one command, with no loop, condition or function "
                               "around it; only the first srun in here is placed");
    }
    const auto earlier = std::span(statement.lines.data(), step.line);
    if (std::ranges::any_of(earlier,
                            [](const auto& line) { return line.next != Next::on_success; })) {
      script_.leave_out(statement, "only the srun is placed, without its condition");
    } else if (!earlier.empty()) {
      launch_.condition = script_.text(statement.offset, earlier.back().end());
    }
    take_consequence(statement, *step.line);
  }

  void take_consequence(const Statement& statement, const Pipeline& line) {
    if (&line == &statement.lines.back()) return;
    bool again = false;
    spec::for_each_command(statement.lines, [&](const ShellCommand& command, const Pipeline&) {
      again |= requeues(command);
    });
    if (again) {
      script_.leave_out(statement, "the requeue is left out; see restart.requeue_on_exit");
    } else {
      launch_.consequence = script_.text(line.end(), statement.lines.back().end());
    }
  }

  // For a loop that does nothing but run the step until it succeeds.
  std::optional<int> retries_of(const Work& work, const Step& step) const {
    const ShellCommand& loop = work.statement->lines[0].commands[0];
    if (work.steps.size() > 1 || work.statement->lines.size() > 1) return std::nullopt;
    bool only_retries = true;
    bool breaks = false;
    spec::for_each_command(loop.body, [&](const ShellCommand& command, const Pipeline& line) {
      breaks |= command.program() == "break";
      only_retries &= &line == step.line || command.kind == ShellCommand::Kind::compound ||
                      is_one_of("break date echo printf sleep true", command.program());
    });
    if (!only_retries) return std::nullopt;
    const std::string head = script_.text(loop.offset, step.line->offset());
    const bool negated = trim(head).ends_with('!');
    if (trim(head) == "until" || (negated && trim(head.substr(0, head.rfind('!'))) == "while")) {
      return endless_retries;
    }
    if (!breaks || negated || (!step.line->tested && step.line->next != Next::on_success)) {
      return std::nullopt;
    }
    if (head.starts_with("while true") || head.starts_with("while :")) return endless_retries;
    const int turns = head.starts_with("for") ? turns_of(loop).value_or(0) : 0;
    const Names used = names_in(script_.text(step.line->offset(), step.line->end()));
    if (turns < 1 || used.expanded.contains(loop.words[0].text)) return std::nullopt;
    return std::min(turns - 1, endless_retries);
  }

  // `srun ... &` and then `wait` is how a script lets its traps run.
  size_t past_wait(size_t next) {
    size_t wait = next;
    while (wait < all_.size() &&
           (all_[wait].statement->is_function() || !all_[wait].statement->calls("wait") ||
            all_[wait].statement->program() == "trap")) {
      ++wait;
    }
    if (wait == all_.size()) {
      if (all_[next - 1].statement->in_background()) {
        script_.leave_out(*all_[next - 1].statement,
                          "the script does not wait for this srun; the job file does");
      }
      return next;
    }
    for (size_t i = next; i < wait; ++i) {
      const Statement& statement = *all_[i].statement;
      if (statement.program() == "trap" || statement.is_function()) {
        launch_.after.push_back(&statement);
      } else if (statement.is_inert() && statement.program() != "sleep") {
        script_.warn(statement, "this is left out: it only printed while srun ran");
      } else if (!script_.text(statement).ends_with("=$!")) {
        script_.leave_out(statement,
                          "this ran while srun did, and a job file has no place for that");
      }
    }
    const Statement& statement = *all_[wait].statement;
    if (statement.lines[0].commands[0].program() == "wait") {
      take_consequence(statement, statement.lines[0]);
    } else {
      script_.leave_out(statement, "sgang waits for the ranks itself");
    }
    return wait + 1;
  }

  // In a hook, an srun runs as it did in the script.
  bool can_stay(const Work& work, bool awaited, const char* hook) {
    const Statement& statement = *work.statement;
    if (!work.steps.empty()) launch_.other_steps.emplace(&statement, work.steps[0]);
    const bool is_main_function = launch_.own.empty() && launch_.steps[0].statement->is_function();
    if (work.hidden_step && is_main_function) {
      script_.leave_out(statement, "this calls the function whose srun has become the command");
      return false;
    }
    if (!work.has_job_step() && !work.hidden_step && !work.launcher) return true;
    const bool beside =
        statement.in_background() || std::ranges::any_of(work.steps, [](const Step& step) {
          return step.line->next == Next::background;
        });
    if (beside && !awaited) {
      script_.leave_out(statement, "this runs beside the job's command; give it a role of its own");
      return false;
    }
    script_.warn(statement,
                 fmt::format("a job has one command, so this runs in {}, with no restart "
                             "and no log for each rank",
                             hook));
    return true;
  }

  Script& script_;
  bool heterogeneous_;
  std::vector<Work> all_;
  std::map<std::string, Work> functions_;
  Launch launch_;
};

}  // namespace

Launch find_launch(Script& script, Values& values, bool heterogeneous) {
  return LaunchFinder(script, values, heterogeneous).find();
}

bool requeues(const ShellCommand& command) {
  if (command.program() == "scontrol") return command.has_word("requeue*");
  return command.program() == "sbatch" && command.has_word("$0 ${0} ${BASH_SOURCE* $BASH_SOURCE");
}

}  // namespace sgang::import::sbatch
