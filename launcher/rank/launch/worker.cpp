#include "base/text.h"
#include "comm/protocol/variables.h"
#include "launcher/plan/frameworks.h"
#include "launcher/plan/gpus.h"
#include "launcher/rank/launch/start.h"

namespace sgang::rank {
namespace {

using spec::Launcher;

// The launcher would start its own interpreter, which need not be the first on PATH.
std::string interpreter_of(const process::Command& command) {
  const std::string& name = command.arguments[0];
  if (fs::path(name).filename().native().starts_with("python")) return name;
  if (const auto script = process::find_program(name, command.environment);
      script && ::access(script->c_str(), R_OK) == 0) {
    const std::string line = split(read_file(*script, 4096), '\n').front();
    const std::vector<std::string> words =
        split(trim(line.substr(std::min<size_t>(2, line.size()))), ' ');
    for (const std::string& word : words) {
      if (line.starts_with("#!") && fs::path(word).filename().native().starts_with("python"))
        return word;
    }
    // pip writes a shell script where the interpreter's path is too long for the first line.
    if (const fs::path beside = script->parent_path() / "python"; fs::exists(beside)) return beside;
  }
  return process::find_program("python", command.environment) ? "python" : "python3";
}

void add_torchrun_variables(const LauncherStart& start, process::Environment& environment) {
  const plan::Place& place = start.context.place;
  const process::Environment variables{
      {"ROLE_NAME", "default"},
      {"ROLE_RANK", std::to_string(place.rank)},
      {"ROLE_WORLD_SIZE", std::to_string(place.size)},
      {"TORCHELASTIC_RUN_ID", start.launcher.standalone ? start.context.step : "none"},
      {"TORCHELASTIC_RESTART_COUNT", std::to_string(place.restarts)},
      {"TORCHELASTIC_MAX_RESTARTS", "0"},
      {"TORCHELASTIC_SIGNALS_TO_HANDLE", "SIGTERM,SIGINT,SIGHUP,SIGQUIT"},
      // There is no agent of torchrun's, so rank 0 serves the store.
      {"TORCHELASTIC_USE_AGENT_STORE", "False"},
      {"TORCHELASTIC_ERROR_FILE",
       fmt::format("{}/error-{}.json", start.context.scratch, place.rank)}};
  for (const auto& [name, value] : variables) environment[name] = value;
  environment.try_emplace("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1");
}

// deepspeed gives these only to workers that it starts through a login.
void add_deepspeed_variables(const LauncherStart& start, process::Environment& environment) {
  if (start.launcher.runs_per_node() ||
      (start.context.place.nodes == 1 && start.launcher.option("force-multi") == nullptr)) {
    return;
  }
  std::string& path = environment["PYTHONPATH"];
  path = fs::current_path().native() + (path.empty() ? "" : ":") + path;
  for (const auto& [name, value] : start.launcher.saved_variables) environment[name] = value;
}

void add_worker_variables(LauncherStart& start) {
  const Launcher& launcher = start.launcher;
  const plan::Place& place = start.context.place;
  process::Environment& environment = start.command.environment;
  if (std::cmp_less(place.node_rank, launcher.hosts.size()))
    choose_gpus(launcher.hosts[place.node_rank].gpus, environment);
  choose_gpus(gpu_ids(launcher), environment);
  plan::add_launchers_variables(launcher.framework, place, start.context.gpus,
                                plan::changed_gpu_list(start.context.gpu_lists, environment),
                                environment);
  if (launcher.framework == spec::Framework::pytorch) add_torchrun_variables(start, environment);
  if (launcher.kind == Launcher::Kind::deepspeed) add_deepspeed_variables(start, environment);
  for (const auto& [name, value] : launcher.environment) environment[name] = value;
  environment[protocol::variables::replaced_launcher] = launcher.name;
}

// The launcher runs up to where it would start its workers, and the hook then makes it one.
void run_up_to_workers(LauncherStart& start) {
  process::Command& command = start.command;
  const plan::Place& place = start.context.place;
  add_hook(start.context, command.environment);
  command.environment[torchrun_variable] = "worker";
  if (start.launcher.kind != Launcher::Kind::accelerate) return;
  // Each rank passes for a machine, so that only rank 0 checks that the port is free.
  command.arguments = spec::with_options(
      command.arguments, start.launcher,
      "num-processes num-machines machine-rank main-process-* gpu-ids deepspeed-multinode-launcher",
      {fmt::format("--num_processes={}", place.size), fmt::format("--num_machines={}", place.size),
       fmt::format("--machine_rank={}", place.rank), "--main_process_ip=" + place.master.address,
       fmt::format("--main_process_port={}", place.master.port), "--gpu_ids=all",
       "--deepspeed_multinode_launcher=standard"});
}

std::vector<std::string> worker_arguments(const LauncherStart& start) {
  const Launcher& launcher = start.launcher;
  const process::Environment& environment = start.command.environment;
  const bool by_torchrun = launcher.kind == Launcher::Kind::torchrun;
  const std::string local_rank = spec::value_of(environment, "LOCAL_RANK");
  std::vector<std::string> arguments;
  if (launcher.starts != Launcher::Starts::program) {
    const std::string chosen = by_torchrun ? spec::value_of(environment, "PYTHON_EXEC") : "";
    arguments = {chosen.empty() ? interpreter_of(start.command) : chosen, "-u"};
  }
  if (launcher.starts == Launcher::Starts::module) arguments.emplace_back("-m");
  arguments.push_back(launcher.target[0]);
  if (!launcher.local_rank_option.empty())
    arguments.push_back(launcher.local_rank_option + "=" + local_rank);
  for (size_t i = 1; i < launcher.target.size(); ++i) {
    std::string& word = arguments.emplace_back(launcher.target[i]);
    constexpr std::string_view macro = "${local_rank}";
    for (size_t at = 0; by_torchrun && (at = word.find(macro, at)) != word.npos;)
      word.replace(at, macro.size(), local_rank);
  }
  return arguments;
}

}  // namespace

process::Command as_worker(LauncherStart start) {
  process::Command& command = start.command;
  const Launcher& launcher = start.launcher;
  if (launcher.kind == Launcher::Kind::mpirun) {
    // Its program may be another launcher.
    start.context.launchers.clear();
    store_context(start.context, command.environment);
  } else {
    stop_watching(command.environment);
  }
  add_worker_variables(start);
  if (launcher.starts == Launcher::Starts::itself) {
    run_up_to_workers(start);
    return command;
  }
  command.arguments = worker_arguments(start);
  // mpirun also looks in the working directory.
  std::string& program = command.arguments[0];
  if (!launcher.runs_per_node() && !process::find_program(program, command.environment) &&
      ::access(program.c_str(), X_OK) == 0) {
    program.insert(0, "./");
  }
  return command;
}

}  // namespace sgang::rank
