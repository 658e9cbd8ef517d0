#include "launcher/jobfile/checks/programs.h"

#include <algorithm>

#include "base/text.h"

namespace sgang::spec {
namespace {

void check_tensorflow_roles(const JobFile& file) {
  const std::vector<std::string> names{"chief", "master", "worker", "ps", "evaluator"};
  for (const Role& role : file.job.roles) {
    const yaml::Location where = file.where("roles." + role.name);
    if (std::ranges::count(names, role.name) == 0) {
      where.refuse("TensorFlow has no role {}; {}", quote(role.name), suggest(role.name, names));
    }
    if (role.name != "worker" && role.name != "ps" && role.max_replicas > 1) {
      where.refuse("TensorFlow takes one {}, not {}", role.name, role.max_replicas);
    }
  }
}

// TensorFlow's parameter servers and evaluator never exit.
std::string default_success(const JobSpec& job) {
  if (job.framework != Framework::tensorflow || job.stepping) return "all";
  for (const char* name : {"chief", "master", "worker"}) {
    if (std::ranges::find(job.roles, name, &Role::name) != job.roles.end()) return name;
  }
  return "all";
}

}  // namespace

std::vector<Launcher> launchers_in(const Command& command) {
  std::vector<Launcher> found;
  if (auto launcher = find_launcher(command.arguments)) found.push_back(*std::move(launcher));
  for (ScriptLauncher& one : find_launchers(command.script))
    found.push_back(std::move(one.launcher));
  return found;
}

bool take_from_launcher(JobFile& file, Role& role, const std::vector<Launcher>& launchers) {
  JobSpec& job = file.job;
  const yaml::Location where =
      file.where(role.command.empty() ? "command" : "roles." + role.name + ".command");
  bool has_replicas = file.given({"roles", role.name, "replicas"});
  for (const Launcher& launcher : launchers) {
    if (job.framework == Framework::none) job.framework = launcher.framework;
    if (const std::string obstacle = launcher.obstacle(); !job.per_node && !obstacle.empty()) {
      where.refuse("{}", obstacle);
    }
    if (!job.per_node && launcher.per_gpu && role.gpus.count > 1) {
      where.refuse("{} would start a rank for each GPU, so write the role as per_node: {}, gpus: 1",
                   launcher.name, role.gpus.count * std::max(role.per_node, 1));
    }
    if (job.roles.size() > 1) continue;
    if (role.per_node == 0 && launcher.per_node > 1 && role.gpus.count == launcher.per_node) {
      where.refuse(
          "gpus is for each of a node's {0} ranks; write gpus: 1, or per_node: {0} if you mean "
          "that",
          launcher.per_node);
    }
    const auto take = [&](int asked, int& ours, const char* key) {
      if (asked != 0 && ours != 0 && asked != ours) {
        where.refuse("{} asks for {}: {}, and the role has {}; keep one, or make them agree",
                     launcher.name, key, asked, ours);
      }
      if (asked != 0) ours = asked;
    };
    int replicas = has_replicas ? role.max_replicas : 0;
    take(launcher.ranks, replicas, "replicas");
    take(launcher.per_node, role.per_node, "per_node");
    // Hosts with unequal slots: Slurm spreads the ranks over that many nodes.
    if (launcher.nodes != 0 && role.nodes == 0 && replicas % launcher.nodes != 0) {
      file.spread_over = launcher.nodes;
    } else {
      take(launcher.nodes, role.nodes, "nodes");
    }
    if (replicas != 0 && !std::exchange(has_replicas, true)) {
      role.min_replicas = role.max_replicas = replicas;
    }
  }
  return has_replicas;
}

void complete_program(JobFile& file) {
  JobSpec& job = file.job;
  if (job.framework == Framework::tensorflow) check_tensorflow_roles(file);
  if (!file.given({"success"})) job.success = default_success(job);
  std::vector<std::string> names{"all"};
  for (const Role& role : job.roles) {
    for (int index = 0; index < role.tasks(); ++index) {
      if (decides_success(job, role, index)) return;
    }
    names.insert(names.end(), {role.name, role.name + "-0"});
  }
  // A job whose every role restarts always is a service, which runs until it is cancelled.
  if (job.success == "all") return;
  file.where("success").refuse("success cannot be {}; {}", quote(job.success),
                               suggest(job.success, names));
}

}  // namespace sgang::spec
