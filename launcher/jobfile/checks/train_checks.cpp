#include "launcher/jobfile/checks/train_checks.h"

#include <algorithm>

#include "base/text.h"

namespace sgang::spec {
namespace {

using engine::TrainConfig;

bool has_key(const JobFile& file, std::string_view key) {
  return train_entry(file, key) != nullptr;
}

// Refuses any of `keys` that is given, unless they apply.
void only_if(const JobFile& file, bool applies, std::string_view keys, std::string_view cause) {
  for (const std::string& key : split(keys, ' ')) {
    if (!applies && has_key(file, key))
      file.where("train." + key).refuse("train.{} {}", key, cause);
  }
}

void refuse_keys_for_commands(const JobFile& file) {
  const JobSpec& job = file.job;
  if (!job.command.empty()) file.where("command").refuse("a job has train or command, not both");
  for (const std::string key : {"framework", "launch", "success"}) {
    const bool plain =
        job.framework == Framework::none && !job.per_node && !job.once && job.success == "all";
    if (!plain && file.given({key})) file.where(key).refuse("{} is for a command, not train", key);
  }
}

// After the roles are arranged, since a role that is added takes the job's policy.
void check_restart_policies(const JobFile& file) {
  const JobSpec& job = file.job;
  for (const Role& role : job.roles) {
    if (const RestartPolicy policy = job.restart_policy(role);
        policy != RestartPolicy::on_failure && policy != RestartPolicy::never) {
      file.where("restart.policy").refuse("the policy {} is for a command, not train", policy);
    }
  }
}

void check_server_role(const JobFile& file, const Role& role, engine::StrategyKind strategy) {
  const std::string path = "roles." + role.name;
  if (strategy != engine::StrategyKind::ps) {
    file.where(path).refuse("the role ps is for train.strategy: ps, not {}", strategy);
  }
  if (role.min_replicas != role.max_replicas) {
    file.where(path + ".replicas").refuse("the number of parameter servers is fixed, not a range");
  }
  if (role.gpus.count > 0) file.where(path + ".gpus").refuse("a parameter server uses no GPU");
}

void arrange_roles(JobFile& file, engine::StrategyKind strategy) {
  std::vector<Role>& roles = file.job.roles;
  std::optional<Role> servers;
  if (const auto it = std::ranges::find(roles, engine::server_role, &Role::name);
      it != roles.end()) {
    check_server_role(file, *it, strategy);
    servers = std::move(*it);
    roles.erase(it);
  }
  if (roles.empty()) roles.emplace_back();
  if (roles.size() > 1) {
    file.where("roles." + roles[1].name)
        .refuse("the {} strategy takes one role{}", strategy,
                strategy == engine::StrategyKind::ps ? " beside ps" : "");
  }
  const Role workers = roles.front();
  if (workers.gpus.count > 1) {
    file.where("roles." + workers.name + ".gpus")
        .refuse("the engine runs one rank for each GPU; write gpus: 1, and {} times the replicas",
                workers.gpus.count);
  }
  if (strategy != engine::StrategyKind::ps) return;
  // Like a worker, so that it needs no node of its own.
  roles.push_back(servers.value_or(Role{.name = std::string(engine::server_role),
                                        .cpus = workers.cpus,
                                        .memory = workers.memory,
                                        .slurm = workers.slurm}));
}

void check_bert(const JobFile& file, const engine::BertConfig& bert) {
  only_if(file, false, "classes label ignore literal",
          "is not for bert, which learns from the text alone");
  only_if(file, bert.pretrained.empty(),
          "bert.layers bert.heads bert.hidden bert.feed_forward bert.vocabulary "
          "bert.vocabulary_size bert.lowercase",
          "cannot be set beside bert.pretrained, whose files decide it");
  only_if(file, bert.vocabulary.empty(), "bert.vocabulary_size",
          "is for a vocabulary that is built, and bert.vocabulary gives one");
  if (bert.hidden % bert.heads != 0) {
    file.where(has_key(file, "bert.heads") ? "train.bert.heads" : "train.bert.hidden")
        .refuse("{} do not divide the hidden size, {}", counted(bert.heads, "head"), bert.hidden);
  }
}

void check_model(const JobFile& file, const TrainConfig& train) {
  const std::string model = train.has_own_model() ? "your own model" : "the " + train.model.text();
  only_if(file, train.model.kind == engine::ModelKind::mlp, "hidden",
          "is for the mlp, not " + model);
  only_if(file, train.model.kind == engine::ModelKind::bert, "bert",
          "is for model: bert, not " + model);
  only_if(file, train.has_own_model(), "options", "is for your own model, not " + model);
  if (train.model.kind == engine::ModelKind::bert) check_bert(file, train.bert);
}

void complete_optimizer(const JobFile& file, engine::OptimizerConfig& optimizer) {
  for (const std::string key : {"momentum", "beta1", "beta2", "eps"}) {
    const bool for_sgd = key == "momentum";
    if (for_sgd != (optimizer.type == engine::OptimizerType::sgd) &&
        has_key(file, "optimizer." + key)) {
      file.where("train.optimizer." + key)
          .refuse("{} is for {}, not for {}", key, for_sgd ? "sgd" : "adam", optimizer.type);
    }
  }
  if (optimizer.type == engine::OptimizerType::adamw && !has_key(file, "optimizer.weight_decay")) {
    optimizer.weight_decay = 0.01;
  }
}

void check_schedule(const JobFile& file, const engine::ScheduleConfig& schedule) {
  only_if(file, schedule.warmup != 0, "schedule.warmup_shape schedule.warmup_from schedule.lag",
          "needs schedule.warmup");
  only_if(file, schedule.type != engine::ScheduleType::constant, "schedule.final_lr schedule.steps",
          "is for a schedule of type linear or cosine");
  only_if(file, schedule.warmup_shape != engine::WarmupShape::log || schedule.warmup > 1,
          "schedule.warmup", "must be at least 2 for the shape log");
  only_if(file, schedule.steps > schedule.warmup || schedule.lag, "schedule.steps",
          fmt::format("must be more than the warm-up, which is {}", schedule.warmup));
}

void check_loss_scale(const JobFile& file, const TrainConfig& train) {
  const engine::LossScaleConfig& scale = train.loss_scale;
  only_if(file, train.precision == engine::Precision::fp16, "loss_scale",
          fmt::format("is for precision: fp16, not {}", train.precision));
  only_if(file, scale.dynamic, "loss_scale.window loss_scale.hysteresis loss_scale.least",
          "is for a dynamic scale");
  only_if(
      file, !scale.dynamic || scale.least <= scale.initial, "loss_scale.least loss_scale.initial",
      fmt::format("would start the scale at {}, below its least, {}", scale.initial, scale.least));
}

void check_strategy(JobFile& file, const TrainConfig& train) {
  const std::string not_this = fmt::format(", not {}", train.strategy);
  only_if(file, !train.offload || is_zero(train.strategy), "offload",
          "is for the strategies zero1, zero2 and zero3" + not_this);
  only_if(file,
          train.compression == engine::Compression::none ||
              train.strategy == engine::StrategyKind::allreduce,
          "compression", "is for the strategy allreduce" + not_this);
  only_if(file, train.strategy == engine::StrategyKind::ps, "ps",
          "is for the strategy ps" + not_this);
  only_if(file, train.ps.async, "ps.staleness ps.scale_lr", "is for ps.async: true");
  only_if(file, !train.ps.async, "ps.grads_to_wait",
          "is for synchronous servers; with async, each gradient is applied as it comes");
  const uint64_t parts = train.ps.grads_to_wait;
  only_if(file, parts <= train.batch, "ps.grads_to_wait",
          fmt::format("is more than the batch has samples, {}", train.batch));
  if (const int workers = file.job.roles.front().max_replicas;
      parts != 0 && std::cmp_less(parts, workers)) {
    file.warn(file.where("train.ps.grads_to_wait"),
              fmt::format("a step has {}, so {} of the {} workers would be idle",
                          counted(parts, "part"), workers - parts, workers));
  }
}

void check_reproducible(const JobFile& file, const TrainConfig& train) {
  if (train.compression != engine::Compression::none) {
    file.where("train.compression")
        .refuse("compression rounds by rank, so it cannot be reproducible");
  }
  only_if(file, !train.ps.async, "ps.async",
          "applies gradients in the order that they arrive, so it cannot be reproducible");
  only_if(file, false, "micro_batch",
          "cannot be set beside reproducible; train.shards cuts the batch there");
  if (const int workers = file.job.roles.front().max_replicas;
      std::cmp_greater(workers, train.shards)) {
    file.where("train.reproducible")
        .refuse("{} are more than train.shards, which is {}", counted(workers, "replica"),
                train.shards);
  }
}

}  // namespace

const yaml::Node* train_entry(const JobFile& file, std::string_view key) {
  const yaml::Node* node = file.root.find("train");
  for (const std::string& name : split(key, '.')) {
    if (node != nullptr) node = node->find(name);
  }
  return node;
}

void add_model_defaults(const JobFile& file, TrainConfig& train) {
  if (train.model.kind != engine::ModelKind::bert) return;
  train.bert.pretrained_dropout = !train.bert.pretrained.empty() && !has_key(file, "bert.dropout");
  // As in DeepSpeed's tutorial.
  if (!has_key(file, "optimizer.lr")) train.optimizer.lr = 1e-4;
  if (!has_key(file, "batch")) train.batch = 8;
}

void complete_train(JobFile& file) {
  TrainConfig& train = file.job.train.value();
  refuse_keys_for_commands(file);
  arrange_roles(file, train.strategy);
  check_restart_policies(file);
  if (train.data.empty()) file.where("train").refuse("train needs data: a file or a directory");
  if (train.steps != 0 && has_key(file, "epochs")) {
    file.where("train.steps").refuse("train has both epochs and steps; keep one");
  }
  add_model_defaults(file, train);
  check_model(file, train);
  complete_optimizer(file, train.optimizer);
  check_schedule(file, train.schedule);
  check_loss_scale(file, train);
  check_strategy(file, train);
  if (train.reproducible) check_reproducible(file, train);
}

}  // namespace sgang::spec
