#include "launcher/spec/consistency.h"

#include <algorithm>
#include <cctype>

#include "base/text.h"

namespace sgang::spec {
namespace {

constexpr int most_ranks = 100'000;
constexpr std::string_view name_rule =
    "use up to 64 letters, digits, \".\", \"_\" and \"-\", starting with a letter or digit";

bool given(const JobFile& file, std::initializer_list<std::string_view> path) {
  const yaml::Node* node = &file.root;
  for (const std::string_view name : path) {
    if (node = node->find(name); node == nullptr) return false;
  }
  return true;
}

// Any two of replicas, nodes and per_node give the third.
void complete_shape(const JobFile& file, Role& role) {
  if (role.nodes == 0 && role.per_node == 0) return;
  const std::string path = "roles." + role.name;
  if (!given(file, {"roles", role.name, "replicas"})) {
    role.nodes = std::max(role.nodes, 1);
    role.per_node = std::max(role.per_node, 1);
    role.min_replicas = role.max_replicas = role.nodes * role.per_node;
    return;
  }
  const int replicas = role.max_replicas;
  const std::string shape = role.per_node == 0 ? fmt::format("evenly over {} nodes", role.nodes)
                            : role.nodes == 0
                                ? fmt::format("as {} a node", role.per_node)
                                : fmt::format("as {} nodes of {}", role.nodes, role.per_node);
  if (role.per_node == 0) role.per_node = std::max(replicas / role.nodes, 1);
  if (role.nodes == 0) role.nodes = replicas / role.per_node;
  if (role.nodes * role.per_node != replicas) {
    file.where(path + ".replicas")
        .refuse("{} cannot be placed {}", counted(replicas, "replica"), shape);
  }
  if (role.min_replicas % role.per_node != 0) {
    file.where(path + ".replicas")
        .refuse("min must be a whole number of nodes, which hold {} each", role.per_node);
  }
}

void check_roles(JobFile& file) {
  JobSpec& job = file.job;
  int64_t ranks = 0;
  for (Role& role : job.roles) {
    const std::string path = "roles." + role.name;
    const yaml::Location where = file.where(path);
    if (!is_name(role.name)) where.refuse("{} cannot name a role: {}", quote(role.name), name_rule);
    complete_shape(file, role);
    ranks += role.max_replicas;
    if (ranks > most_ranks) {
      where.refuse("more than the limit of {} replicas", most_ranks);
    }
    if (!job.train && role.min_replicas != role.max_replicas) {
      file.where(path + ".replicas").refuse("only train can run on a range of replicas");
    }
    if (job.train && !role.command.empty()) {
      file.where(path + ".command").refuse("a job has train or command, not both");
    }
    if (!job.train && job.command.empty() && role.command.empty()) {
      if (job.roles.size() > 1) where.refuse("the role {} has no command", quote(role.name));
      file.root.location.refuse("the job needs train or command");
    }
    const Role& first = job.roles.front();
    if (job.roles.size() > 1 && (role.nodes != 0 || role.cpus != first.cpus ||
                                 role.gpus != first.gpus || role.memory != first.memory)) {
      where.refuse(
          "several roles must have the same cpus, gpus and memory, and no nodes or per_node");
    }
  }
}

void check_train(const JobFile& file, const engine::TrainConfig& train) {
  const JobSpec& job = file.job;
  if (!job.command.empty()) file.where("command").refuse("a job has train or command, not both");
  if (job.roles.size() > 1) {
    file.where("roles." + job.roles[1].name).refuse("the allreduce strategy takes one role");
  }
  if (train.data.empty()) file.where("train").refuse("train needs data: a directory of IDX files");
  if (train.steps != 0 && given(file, {"train", "epochs"})) {
    file.where("train.steps").refuse("train has both epochs and steps; keep one");
  }
  if (train.model != "mlp" && given(file, {"train", "hidden"})) {
    file.where("train.hidden").refuse("train.hidden is for the mlp, not the {}", train.model);
  }
  for (const std::string key : {"momentum", "beta1", "beta2", "eps"}) {
    const std::string owner = key == "momentum" ? "sgd" : "adam";
    if (owner != train.optimizer.type && given(file, {"train", "optimizer", key})) {
      file.where("train.optimizer." + key)
          .refuse("{} is for {}, not for {}", key, owner, train.optimizer.type);
    }
  }
  if (train.reproducible && std::cmp_greater(job.ranks(), train.shards)) {
    file.where("train.reproducible")
        .refuse("{} are more than train.shards, which is {}", counted(job.ranks(), "replica"),
                train.shards);
  }
}

}  // namespace

bool is_name(std::string_view name) {
  const auto plain = [](unsigned char c) { return std::isalnum(c) != 0; };
  return !name.empty() && name.size() <= 64 && plain(name[0]) &&
         std::ranges::all_of(name,
                             [&](char c) { return plain(c) || c == '.' || c == '_' || c == '-'; });
}

void complete_and_check(JobFile& file) {
  const JobSpec& job = file.job;
  if (!given(file, {"name"})) file.where("name").refuse("the job needs a name");
  if (!is_name(job.name)) {
    file.where("name").refuse("{} cannot name a job: {}", quote(job.name), name_rule);
  }
  check_roles(file);
  if (job.train) return check_train(file, *job.train);
  if (!job.restart.requeue_on_exit.empty() && !job.restart.requeue) {
    file.where("restart.requeue_on_exit").refuse("requeue_on_exit needs restart.requeue, its cap");
  }
  for (const std::string key : {"every", "keep"}) {
    if (given(file, {"checkpoint", key})) {
      file.where("checkpoint." + key)
          .refuse("checkpoint.{} is for train; a command writes its own checkpoints", key);
    }
  }
}

}  // namespace sgang::spec
