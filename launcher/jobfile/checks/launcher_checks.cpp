#include "launcher/jobfile/checks/launcher_checks.h"

#include <algorithm>
#include <array>
#include <set>

#include "base/text.h"
#include "launcher/command/launchers.h"
#include "launcher/command/shell_commands.h"
#include "launcher/jobfile/checks/launcher_script.h"

namespace sgang::spec {
namespace {

// Finds the launchers that sgang does not replace: behind a wrapper, in a variable or in a string.
class HiddenLaunchers {
 public:
  explicit HiddenLaunchers(const Variables& env) {
    for (const auto& [name, value] : env) values_[name] = value.value_or("");
  }

  void search(std::string_view script, int depth) {
    constexpr int deepest = 8;
    if (depth > deepest) return;
    for_each_command(parse_script(script).body, [&](const ShellCommand& command, const Pipeline&) {
      if (command.kind != ShellCommand::Kind::simple) return;
      for (const ShellWord& word : command.prefix) assign(word.text);
      if (is_one_of("declare export local readonly", command.program())) {
        for (const ShellWord& word : command.words) assign(word.text);
      }
      search(command.texts(), depth);
    });
  }

  void search(const std::vector<std::string>& all, int depth) {
    const size_t first = behind_wrappers(all);
    if (first == all.size()) return;
    const std::vector<std::string> words(all.begin() + static_cast<std::ptrdiff_t>(first),
                                         all.end());
    const std::string rest = join(words, " ").substr(words[0].size());
    if (auto launcher = find_launcher(words)) {
      if (first > 0 || depth > 0) found_.emplace_back(*std::move(launcher), rest);
    } else if (words[0] == "eval") {
      search(rest, depth + 1);
    } else if (const auto call = find_shell_call(words); call && call->shell == 0) {
      search(words[call->script], depth + 1);
    } else if (const auto value = values_.extract(variable_at_start(words[0]))) {
      // Each value is followed once, so that variables made of variables cannot multiply the work.
      search(value.mapped() + rest, depth + 1);
    }
  }

  // With the text of its arguments.
  const std::vector<std::pair<Launcher, std::string>>& found() const { return found_; }

 private:
  static std::string variable_at_start(const std::string& word) {
    const size_t start = word.find_first_not_of("${");
    if (!word.starts_with('$') || start == word.npos) return "";
    return word.substr(start, word.find_first_of("}[: ", start) - start);
  }

  void assign(const std::string& word) {
    const size_t equals = word.find('=');
    if (equals == word.npos || equals == 0) return;
    const std::string name = word.substr(0, word.find_first_of("+="));
    std::string value = word.substr(equals + 1);
    if (value.starts_with('(') && value.ends_with(')')) {
      value = value.substr(1, value.size() - 2);
      std::ranges::replace(value, '\n', ' ');
    }
    if (word[equals - 1] == '+' || variable_at_start(value) == name) {
      values_[name] += " " + value;
    } else {
      values_[name] = std::move(value);
    }
  }

  std::map<std::string, std::string> values_;
  std::vector<std::pair<Launcher, std::string>> found_;
};

class RoleCheck {
 public:
  RoleCheck(JobFile& file, const Role& role, const Environment& environment)
      : file_(file),
        job_(file.job),
        role_(role),
        environment_(environment),
        where_(file.where(role.command.empty() ? "command" : "roles." + role.name + ".command")) {}

  void run() {
    const Command& command = job_.command_of(role_);
    std::vector<std::string> words = command.arguments;
    words.insert(words.end(), job_.args_of(role_).begin(), job_.args_of(role_).end());
    const auto call = find_shell_call(words);
    const std::string& script = call ? words[call->script] : command.script;
    refuse_srun(words);
    for (const SimpleCommand& one : simple_commands(script)) refuse_srun(one.words);
    if (job_.per_node) return;

    if (const auto launcher = find_launcher(words)) check(*launcher);
    const Variables env = job_.env_of(role_);
    HiddenLaunchers hidden(env);
    if (call) {
      hidden.search(script, 1);
    } else {
      hidden.search(words, 0);
      hidden.search(script, 0);
    }
    for (const auto& [launcher, options] : hidden.found())
      refuse_if_doubled(launcher, options, env);
    bool checked_surroundings = false;
    for (const auto& [offset, launcher] : find_launchers(command.script)) {
      check(launcher);
      if (starts_several(launcher) && !std::exchange(checked_surroundings, true)) {
        check_launcher_script(script, launcher, env, where_);
      }
    }
  }

 private:
  void refuse_srun(const std::vector<std::string>& all) const {
    const std::vector<std::string> words = without_wrappers(all);
    const auto shares = [](const std::string& word) {
      return word.starts_with("--overlap") || word.starts_with("--jobid") || word == "--version";
    };
    if (words.empty() || program_name(words[0]) != "srun" || std::ranges::any_of(words, shares))
      return;
    where_.refuse(
        "the command runs in each rank already, so srun would wait for ever; leave it out");
  }

  void refuse_if_doubled(const Launcher& launcher, const std::string& options,
                         const Variables& env) const {
    if (job_.ranks() == 1 || (launcher.target.empty() && launcher.unsupported == "--version"))
      return;
    if (launcher.runs_per_node()) {
      // A launcher in every rank is correct if the launchers have been told how to join each other.
      const auto has = [&](std::string_view text) { return options.find(text) != options.npos; };
      const bool told = has("nnodes") || has("machines") || has("config") ||
                        std::ranges::count(env, "PET_NNODES", &Variables::value_type::first) > 0;
      const bool one_for_each = role_.per_node <= 1 || launcher.nodes == role_.tasks() ||
                                has("WORLD_SIZE") || has("NTASKS");
      const bool joins = told && one_for_each && launcher.nodes != 1 && !has("--standalone");
      if (role_.tasks() == 1 || joins) return;
    }
    where_.refuse(
        "behind another command, in a variable or in a string, {} would start its ranks again in "
        "each of ours; start a command of the line with it{}",
        launcher.name, launcher.runs_per_node() ? ", or set launch: per-node" : "");
  }

  // Whether one launcher would have started more than one of our ranks.
  bool starts_several(const Launcher& launcher) const {
    if (!launcher.runs_per_node()) return job_.ranks() > 1;
    return role_.per_node > 1 || launcher.per_node > 1 ||
           launcher.ranks > std::max(launcher.nodes, 1);
  }

  bool role_has_size() const {
    return std::ranges::any_of(std::array{"replicas", "nodes", "per_node"}, [&](const char* key) {
      return file_.given({"roles", role_.name, key});
    });
  }

  void check(const Launcher& launcher) {
    if (!launcher.elastic_option.empty()) {
      where_.refuse(
          "{}'s {} cannot be honoured: the job would keep its size, and restart when a "
          "rank dies; leave out the elastic options to run it that way",
          launcher.name, launcher.elastic_option);
    }
    if (launcher.most_nodes != 0) check_range(launcher);
    const bool sized = role_has_size() || launcher.ranks != 0 || launcher.nodes != 0;
    if (!launcher.host_file.empty() && !sized && !launcher.counts_by_variable) {
      where_.refuse(
          "sgang does not read {}'s host file {}, so nothing says how many ranks to "
          "start; give the role's nodes and per_node",
          launcher.name, quote(launcher.host_file));
    }
    if (launcher.name == "accelerate launch") check_saved_settings(launcher, sized);
    if (launcher.name == "deepspeed") check_saved_variables();
    if (launcher.restarts > 0 && !file_.given({"restart", "max"})) {
      job_.restart.max = launcher.restarts;
    }
  }

  // torchrun also restarts every rank at a failure, so a fixed size within its range behaves the
  // same.
  void check_range(const Launcher& launcher) {
    const int nodes = role_.nodes != 0 ? role_.nodes : job_.ranks();
    if (!role_has_size() || nodes < launcher.least_nodes || nodes > launcher.most_nodes) {
      where_.refuse(
          "{} asks for {} to {} nodes, and a job keeps its size; give the role's nodes "
          "in that range",
          launcher.name, launcher.least_nodes, launcher.most_nodes);
    }
  }

  // `accelerate launch` takes what its options leave open from this file.
  void check_saved_settings(const Launcher& launcher, bool sized) const {
    const auto either = [&](const char* name, const fs::path& otherwise) {
      const std::string value = value_of(environment_, name);
      return value.empty() ? otherwise : fs::path(value);
    };
    const fs::path cache = either("XDG_CACHE_HOME", either("HOME", "/") / ".cache");
    const fs::path path =
        either("HF_HOME", cache / "huggingface") / "accelerate/default_config.yaml";
    if (std::error_code ignored; !job_.image_of(role_).empty() || !fs::exists(path, ignored))
      return;
    for (const yaml::Node& setting : yaml::parse(read_source(path).text, path).children) {
      const std::string value = lower(setting.text);
      const bool changes =
          setting.key == "distributed_type" ? !is_one_of("no multi_gpu multi_cpu", value)
          : setting.key == "mixed_precision"
              ? value != "no" && !launcher.environment.contains("ACCELERATE_MIXED_PRECISION")
          : setting.key == "num_processes"
              ? value != "1" && !sized && !launcher.counts_by_variable
              : setting.key == "dynamo_config" && !setting.children.empty();
      if (!changes) continue;
      where_.refuse(
          "accelerate launch would take {} from {}, which sgang does not read; start it "
          "once on each node, with launch: per-node",
          setting.key, setting.location.text());
    }
  }

  // deepspeed gives them to the ranks of a job on several nodes.
  void check_saved_variables() const {
    if (role_.nodes == 1 || job_.ranks() == 1) return;
    for (const std::string& directory : {job_.directory, value_of(environment_, "HOME")}) {
      const fs::path path = fs::path(directory) / ".deepspeed_env";
      if (std::error_code ignored; directory.empty() || !fs::exists(path, ignored)) continue;
      for (const std::string& line : split(read_source(path).text, '\n')) {
        const std::string name(trim(line.substr(0, line.find('='))));
        const auto sets = [&](const auto& entries) {
          return std::ranges::any_of(entries, [&](const auto& one) { return one.first == name; });
        };
        if (!is_variable_name(name) || sets(job_.env) || sets(role_.env) || sets(job_.secrets))
          continue;
        where_.refuse(
            "deepspeed would take {} from {}, which sgang does not read; give it under env", name,
            path.native());
      }
    }
  }

  JobFile& file_;
  JobSpec& job_;
  const Role& role_;
  const Environment& environment_;
  yaml::Location where_;
};

}  // namespace

void check_launchers(JobFile& file, const Environment& environment) {
  // For roles that share the job's command, the checks depend only on the ranks per node.
  std::set<bool> checked;
  for (const Role& role : file.job.roles) {
    const bool own = !role.command.empty() || !role.args.empty();
    if (own || checked.insert(role.per_node > 1).second) RoleCheck(file, role, environment).run();
  }
}

}  // namespace sgang::spec
