#include "launcher/rank/launch/start.h"

#include <algorithm>

#include "base/text.h"
#include "launcher/plan/gpus.h"

namespace sgang::rank {

spec::LauncherSetting launcher_setting(const LaunchContext& context,
                                       process::Environment environment) {
  for (const auto& [name, value] : context.defaults) {
    if (spec::value_of(environment, name) == value) environment.erase(name);
  }
  return {std::move(environment), spec::files_in("."), true};
}

int workers_on_node(const LauncherStart& start) {
  using Counts = spec::Launcher::Counts;
  const spec::Launcher& launcher = start.launcher;
  const LaunchContext& context = start.context;
  if (launcher.per_node != 0) return launcher.per_node;
  if (launcher.ranks != 0) {
    const int nodes = launcher.nodes != 0 ? launcher.nodes
                      : context.alone     ? 1
                                          : context.place.nodes;
    return (launcher.ranks + nodes - 1) / nodes;
  }
  const auto gpus = static_cast<int>(plan::visible_gpus(start.command.environment).size());
  if (launcher.counts == Counts::nothing) return context.replicas();
  if (launcher.counts == Counts::gpus_if_any && gpus == 0) return context.replicas();
  return launcher.counts == Counts::cpus ? 0 : gpus;
}

void leave_task_to_launcher(LauncherStart& start, int workers) {
  process::Environment& environment = start.command.environment;
  const LaunchContext& context = start.context;
  stop_watching(environment);
  // These describe the task, and sgang's library would take them for a worker's.
  for (const char* name : {"SGANG_RANK", "SGANG_LOCAL_RANK", "SGANG_LOCAL_SIZE", "SGANG_NODE_RANK",
                           "SGANG_GPUS", "SGANG_MASTER_PORT"}) {
    environment.erase(name);
  }
  for (const auto& [name, value] : context.defaults) {
    if (spec::value_of(environment, name) != value) continue;
    if (name == "OMP_NUM_THREADS") {
      const int cpus = context.cpus * context.replicas();
      environment[name] = std::to_string(workers == 0 ? 1 : std::max(cpus / workers, 1));
    } else if (workers != 1 || name.starts_with("PET_")) {
      environment.erase(name);
    }
  }
}

void choose_gpus(const std::vector<int>& numbers, process::Environment& environment) {
  const std::vector<std::string> visible = plan::visible_gpus(environment);
  if (numbers.empty() || numbers.size() >= visible.size() ||
      std::cmp_greater_equal(std::ranges::max(numbers), visible.size())) {
    return;
  }
  std::vector<std::string> chosen;
  for (const int number : numbers) chosen.push_back(visible[number]);
  environment[plan::gpu_list_name(environment)] = join(chosen, ",");
}

std::vector<int> gpu_ids(const spec::Launcher& launcher) {
  const spec::LauncherOption* const option = launcher.option("gpu-ids");
  std::vector<int> numbers;
  for (const std::string& id : split(option != nullptr ? option->value() : "", ',')) {
    if (const auto number = to_number<uint16_t>(trim(id))) numbers.push_back(*number);
  }
  return numbers;
}

}  // namespace sgang::rank
