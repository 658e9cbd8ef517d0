#include "launcher/rank/unwrap.h"

#include "base/error.h"
#include "base/text.h"
#include "launcher/command/launchers.h"
#include "launcher/job/expand.h"

namespace sgang::rank {
namespace {

using spec::Launcher;

// The launcher would start its own interpreter, which need not be the first on PATH.
std::string interpreter_of(const process::Command& command) {
  const std::string& name = command.arguments[0];
  if (fs::path(name).filename().native().starts_with("python")) return name;
  const std::string path = spec::value_of(command.environment, "PATH");
  if (const auto found = process::find_program(name, path)) {
    const fs::path script = fs::path(command.directory) / *found;
    const std::string line = split(read_file(script, 4096), '\n').front();
    const std::vector<std::string> words =
        split(trim(line.substr(std::min<size_t>(2, line.size()))), ' ');
    for (const std::string& word : words) {
      if (line.starts_with("#!") && fs::path(word).filename().native().starts_with("python"))
        return word;
    }
    // pip writes a shell script where the interpreter's path is too long for the first line.
    if (const fs::path beside = script.parent_path() / "python"; fs::exists(beside)) return beside;
  }
  return process::find_program("python", path) ? "python" : "python3";
}

void require_same_shape(const Launcher& launcher, const process::Environment& environment) {
  const auto number = [&](const char* name) {
    return to_number<int64_t>(spec::value_of(environment, name)).value_or(1);
  };
  const int64_t asked =
      launcher.ranks != 0 ? launcher.ranks : int64_t{launcher.nodes} * launcher.per_node;
  if (const int64_t ranks = number("SGANG_WORLD_SIZE"); asked != 0 && asked != ranks) {
    throw InputError("{} asks for {}, and sgang has started {}; make them agree", launcher.name,
                     counted(asked, "rank"), ranks);
  }
  if (const size_t gpus = split(spec::value_of(environment, "SGANG_GPUS"), ',').size();
      launcher.per_gpu && gpus > 1) {
    throw InputError(
        "{} would start a rank for each GPU, and this task has {}; ask for a task for each",
        launcher.name, gpus);
  }
  if (const int64_t here = number("SGANG_LOCAL_SIZE"); asked == 0 && launcher.per_node > here) {
    throw InputError("{} asks for {} on a node, and sgang has started {}; make them agree",
                     launcher.name, counted(launcher.per_node, "rank"), here);
  }
}

}  // namespace

void unwrap(process::Command& command) {
  const auto launcher = spec::find_launcher(command.arguments);
  if (!launcher) return;
  if (const std::string obstacle = launcher->obstacle(); !obstacle.empty()) {
    throw InputError("{}", obstacle);
  }
  require_same_shape(*launcher, command.environment);

  std::vector<std::string> arguments;
  if (launcher->starts != Launcher::Starts::program) arguments = {interpreter_of(command), "-u"};
  if (launcher->starts == Launcher::Starts::module) arguments.emplace_back("-m");
  arguments.push_back(launcher->target[0]);
  if (!launcher->local_rank_option.empty()) {
    const std::string rank = spec::value_of(command.environment, "LOCAL_RANK");
    arguments.push_back(launcher->local_rank_option + "=" + (rank.empty() ? "0" : rank));
  }
  arguments.insert(arguments.end(), launcher->target.begin() + 1, launcher->target.end());
  command.arguments = std::move(arguments);
  for (const auto& [name, value] : launcher->environment) command.environment[name] = value;
}

}  // namespace sgang::rank
