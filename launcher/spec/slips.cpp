#include "launcher/spec/slips.h"

#include <algorithm>

#include "base/text.h"
#include "launcher/spec/shell_words.h"

namespace sgang::spec {
namespace {

std::string unexpanded(const std::string& text) {
  if (text.starts_with("~/")) return "~ stays as it is; write ${HOME}";
  for (size_t at = 0; (at = text.find('$', at)) != std::string::npos; ++at) {
    const size_t end = text.find_first_not_of("ABCDEFGHIJKLMNOPQRSTUVWXYZ_", at + 1);
    const std::string name = text.substr(at + 1, end - at - 1);
    if (name.size() > 1) return fmt::format("${0} stays as it is; write ${{{0}}}", name);
  }
  return "";
}

std::string slip_in(const Command& command, bool translated) {
  const std::vector<SimpleCommand> commands =
      command.script.empty() ? std::vector<SimpleCommand>{{0, command.arguments}}
                             : simple_commands(command.script);
  for (const auto& [offset, words] : commands) {
    if (!words.empty() && fs::path(words[0]).filename() == "srun") {
      return "the command runs in each rank already, so srun would wait for ever; leave it out";
    }
  }
  // A program that is given code expands its own variables.
  if (!translated && std::ranges::count(command.arguments, "-c") == 0) {
    for (const std::string& argument : command.arguments) {
      if (std::string slip = unexpanded(argument); !slip.empty()) return slip;
    }
  }
  const std::string& script = command.script;
  if (commands.size() < 2 || script.find("set -") != std::string::npos) return "";
  const auto harmless = {"echo", "date", "printf", "tee"};
  const auto& [offset, words] = commands.back();
  if (std::ranges::count(harmless, words[0]) == 0 ||
      trim(script.substr(0, offset)).ends_with("&&") ||
      std::ranges::all_of(commands, [&](const auto& one) {
        return std::ranges::count(harmless, one.words[0]) > 0;
      })) {
    return "";
  }
  return fmt::format(
      "the rank's status will be that of {}, which hides a failure; start with set -eo pipefail",
      words[0]);
}

}  // namespace

std::vector<std::string> find_slips(const JobFile& file) {
  std::vector<std::string> warnings = file.warnings;
  const auto add = [&](const std::string& key, const std::string& slip) {
    if (!slip.empty())
      warnings.push_back(fmt::format("{}: warning: {}", file.where(key).text(), slip));
  };
  add("command", slip_in(file.job.command, file.translated));
  for (const Role& role : file.job.roles)
    add("roles." + role.name + ".command", slip_in(role.command, file.translated));
  for (const auto& [name, value] : file.job.env) {
    if (!file.translated) add("env." + name, unexpanded(value.value_or("")));
  }
  for (const Role& role : file.job.roles) {
    const std::string words =
        join(file.job.command_of(role).arguments, " ") + join(file.job.args_of(role), " ");
    for (const auto& [name, secret] : file.job.secrets_of(role)) {
      if (words.find("${" + name + "}") == std::string::npos) continue;
      add(role.command.empty() ? "command" : "roles." + role.name + ".command",
          fmt::format("as an argument, the secret {} shows in the node's process list", name));
    }
  }
  return warnings;
}

}  // namespace sgang::spec
