#include "launcher/command/launchers.h"

#include <algorithm>

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "launcher/command/dialects/dialects.h"
#include "launcher/yaml/node.h"

namespace sgang::spec {
namespace {

// The script or module that a Python command runs, and how many words lead up to its arguments.
std::pair<std::string, size_t> pythons_program(const std::vector<std::string>& command) {
  for (size_t at = 1; at < command.size(); ++at) {
    const std::string& word = command[at];
    if (!word.starts_with('-')) return {std::string(program_name(word)), at + 1};
    if (word.starts_with("--")) continue;
    const size_t letter = word.find_first_of("cmWX");
    if (letter == word.npos) continue;
    if (word[letter] == 'c') break;
    std::string value = word.substr(letter + 1);
    if (value.empty() && at + 1 < command.size()) value = command[++at];
    if (word[letter] == 'm') return {value, at + 1};
  }
  return {};
}

}  // namespace

FileReader files_in(const std::string& directory) {
  return [directory](const std::string& name) -> std::optional<std::string> {
    const fs::path path = fs::path(directory) / name;
    std::error_code error;
    if (!fs::is_regular_file(path, error) || fs::file_size(path, error) > yaml::largest_file ||
        ::access(path.c_str(), R_OK) != 0) {
      return std::nullopt;
    }
    return read_file(path, yaml::largest_file);
  };
}

const LauncherOption* Launcher::option(std::string_view option_name) const {
  const auto last =
      std::ranges::find(options.rbegin(), options.rend(), option_name, &LauncherOption::name);
  return last == options.rend() ? nullptr : &*last;
}

std::string Launcher::spelling(std::string_view option_name) const {
  const LauncherOption* const given = option(option_name);
  if (given != nullptr && !given->typed.empty()) return given->typed;
  std::string usual = fmt::format("--{}", option_name);
  if (kind == Kind::accelerate || kind == Kind::deepspeed)
    std::replace(usual.begin() + 2, usual.end(), '-', '_');
  return usual;
}

std::string Launcher::count_options() const {
  std::vector<std::string> given;
  for (const std::string& counting :
       split("nnodes nproc-per-node num-machines num-processes num-nodes num-gpus num-proc np "
             "npernode slots-per-host host hosts hostfile include exclude",
             ' ')) {
    if (option(counting) != nullptr) given.push_back(spelling(counting));
  }
  return given.empty() ? "" : " with " + join(given, " and ");
}

bool Launcher::runs_per_node() const {
  if (kind == Kind::accelerate) return option("mpirun-hostfile") == nullptr;
  return kind == Kind::torchrun || (kind == Kind::deepspeed && option("no-ssh") != nullptr);
}

bool Launcher::only_prints() const {
  return option("help") != nullptr || (options.empty() && target.empty());
}

bool Launcher::has_uneven_hosts() const {
  return std::ranges::any_of(hosts, [&](const auto& host) { return host.ranks != hosts[0].ranks; });
}

std::optional<Launcher> find_launcher(const std::vector<std::string>& command,
                                      const LauncherSetting& setting) {
  using Kind = Launcher::Kind;
  if (command.empty()) return std::nullopt;
  std::string program(program_name(command[0]));
  size_t words = 1;
  // A variable that names the interpreter, as in `$PYTHON -m torch.distributed.run`.
  const bool python =
      program.starts_with("python") || (!setting.expanded && program.starts_with('$') &&
                                        command.size() > 1 && is_one_of("-m -u", command[1]));
  if (python) std::tie(program, words) = pythons_program(command);

  const auto read = [&](Kind kind, const std::string& name, Framework framework, auto dialect) {
    Launcher launcher{.kind = kind, .name = name, .framework = framework, .words = words};
    LauncherReader reader(command, setting, launcher);
    dialect(reader);
    reader.count_listed_gpus();
    if (launcher.error.empty() && launcher.target.empty() && launcher.unsupported.empty())
      launcher.error = name + " is given no program to run";
    return launcher;
  };
  if (is_one_of("torchrun torch.distributed.run torch.distributed.launch", program))
    return read(Kind::torchrun, program, Framework::pytorch, read_torchrun);
  const bool has_verb = is_one_of("accelerate accelerate.commands.accelerate_cli", program) &&
                        words < command.size() && command[words] == "launch";
  if (has_verb || is_one_of("accelerate-launch accelerate.commands.launch", program)) {
    words += has_verb ? 1 : 0;
    return read(Kind::accelerate, "accelerate launch", Framework::pytorch, read_accelerate);
  }
  if (is_one_of("deepspeed deepspeed.launcher.runner", program) || (python && program == "ds"))
    return read(Kind::deepspeed, "deepspeed", Framework::deepspeed, read_deepspeed);
  if (is_one_of("horovodrun horovod.runner.launch", program))
    return read(Kind::horovodrun, "horovodrun", Framework::horovod, read_horovodrun);
  if (!python &&
      is_one_of("mpirun mpiexec orterun prterun", program.substr(0, program.find('.'))) &&
      !program.ends_with(".sh") && !program.ends_with(".py")) {
    return read(Kind::mpirun, program, Framework::mpi, read_mpirun);
  }
  return std::nullopt;
}

std::vector<std::string> with_options(const std::vector<std::string>& command,
                                      const Launcher& launcher, std::string_view removed,
                                      const std::vector<std::string>& added) {
  std::vector<bool> kept(command.size(), true);
  for (const LauncherOption& option : launcher.options) {
    if (!is_one_of(removed, option.name)) continue;
    for (size_t i = option.at; i < option.end; ++i) kept[i] = false;
  }
  std::vector<std::string> result;
  for (size_t i = 0; i < command.size(); ++i) {
    if (kept[i]) result.push_back(command[i]);
    if (i + 1 == launcher.words) result.insert(result.end(), added.begin(), added.end());
  }
  return result;
}

std::vector<ScriptLauncher> find_launchers(std::string_view script) {
  std::vector<ScriptLauncher> found;
  for (const auto& [offset, words] : simple_commands(script)) {
    if (auto launcher = find_launcher(words)) found.push_back({offset, *std::move(launcher)});
  }
  return found;
}

}  // namespace sgang::spec
