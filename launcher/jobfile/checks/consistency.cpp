#include "launcher/jobfile/checks/consistency.h"

#include <algorithm>

#include "base/text.h"
#include "launcher/jobfile/checks/launcher_checks.h"
#include "launcher/jobfile/checks/programs.h"
#include "launcher/jobfile/checks/stepping.h"
#include "launcher/jobfile/checks/train_checks.h"

namespace sgang::spec {
namespace {

constexpr int most_ranks = 100'000;
constexpr std::string_view name_rule =
    "use up to 64 letters, digits, \".\", \"_\" and \"-\", starting with a letter or digit";

// Any two of replicas, nodes and per_node give the third.
void complete_shape(const JobFile& file, Role& role, bool has_replicas) {
  if (role.nodes == 0 && role.per_node == 0) return;
  const std::string path = "roles." + role.name;
  if (!has_replicas) {
    role.nodes = std::max(role.nodes, 1);
    role.per_node = std::max(role.per_node, 1);
    role.min_replicas = role.max_replicas =
        static_cast<int>(std::min<int64_t>(int64_t{role.nodes} * role.per_node, most_ranks + 1));
    return;
  }
  const int replicas = role.max_replicas;
  const std::string shape = role.per_node == 0 ? fmt::format("evenly over {} nodes", role.nodes)
                            : role.nodes == 0
                                ? fmt::format("as {} a node", role.per_node)
                                : fmt::format("as {} nodes of {}", role.nodes, role.per_node);
  if (role.per_node == 0) role.per_node = std::max(replicas / role.nodes, 1);
  if (role.nodes == 0) role.nodes = replicas / role.per_node;
  if (int64_t{role.nodes} * role.per_node != replicas) {
    file.where(path + ".replicas")
        .refuse("{} cannot be placed {}", counted(replicas, "replica"), shape);
  }
  if (role.min_replicas % role.per_node != 0) {
    file.where(path + ".replicas")
        .refuse("min must be a whole number of nodes, which hold {} each", role.per_node);
  }
}

void check_roles(JobFile& file, const Environment& environment) {
  JobSpec& job = file.job;
  int64_t ranks = 0;
  JobLaunchers launchers(file, environment);
  for (Role& role : job.roles) {
    const std::string path = "roles." + role.name;
    const yaml::Location where = file.where(path);
    if (!is_name(role.name)) where.refuse("{} cannot name a role: {}", quote(role.name), name_rule);
    complete_shape(file, role, launchers.complete(role));
    ranks += role.max_replicas;
    if (ranks > most_ranks) {
      where.refuse("more than the limit of {} replicas", most_ranks);
    }
    if (job.train && !role.command.empty()) {
      file.where(path + ".command").refuse("a job has train or command, not both");
    }
    if (!job.args_of(role).empty() && (job.train || !job.command_of(role).script.empty())) {
      file.where(role.args.empty() ? "args" : path + ".args")
          .refuse("args goes with an image's entry point, or with a command that is a list");
    }
    if (!job.train && job.command_of(role).empty() && job.image_of(role).empty()) {
      if (job.roles.size() > 1) where.refuse("the role {} has no command", quote(role.name));
      file.root.location.refuse("the job needs train or command");
    }
  }
  launchers.choose_launch();
  for (Role& role : job.roles) complete_placement(job, role);
}

}  // namespace

void complete_placement(const JobSpec& job, Role& role) {
  const bool gpus_by_node = role.gpus.count > 0 && (job.gpu_request == GpuRequest::gres ||
                                                    job.gpu_request == GpuRequest::gpus_per_node);
  if (role.per_node == 0 && (job.per_node || gpus_by_node)) {
    role.per_node = 1;
    role.nodes = role.max_replicas;
  }
  if (job.per_node) role.bundle = role.per_node;
}

void complete_roles(JobFile& file, const Environment& environment) {
  const JobSpec& job = file.job;
  if (!file.given({"name"})) file.where("name").refuse("the job needs a name");
  if (!is_name(job.name)) {
    file.where("name").refuse("{} cannot name a job: {}", quote(job.name), name_rule);
  }
  check_roles(file, environment);
}

void complete_and_check(JobFile& file) {
  const JobSpec& job = file.job;
  complete_stepping(file);
  if (job.train) return complete_train(file);
  complete_program(file);
  if (!job.restart.requeue_on_exit.empty() && !job.restart.requeue) {
    file.where("restart.requeue_on_exit").refuse("requeue_on_exit needs restart.requeue, its cap");
  }
}

}  // namespace sgang::spec
