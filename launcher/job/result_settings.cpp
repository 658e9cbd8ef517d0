#include "launcher/job/result_settings.h"

#include "base/json.h"

namespace sgang::spec {
namespace {

struct SettingsText {
  std::map<std::string, std::string> by_key;

  void add(const std::string& key, const Json& value) {
    by_key[key] = value.is_string() ? value.get<std::string>() : dump_json(value);
  }
  // `usual` is the value with which checkpoints that lack the key were written.
  void add_unless(const std::string& key, const Json& value, const Json& usual) {
    if (value != usual) add(key, value);
  }
};

void add_bert(const engine::BertConfig& bert, SettingsText& settings) {
  settings.add_unless("train.bert.sequence", bert.sequence, 128);
  settings.add_unless("train.bert.mask", bert.mask, 0.15);
  if (!bert.pretrained_dropout) settings.add_unless("train.bert.dropout", bert.dropout, 0.1);
  if (!bert.pretrained.empty()) return;
  settings.add_unless("train.bert.layers", bert.layers, 6);
  settings.add_unless("train.bert.heads", bert.heads, 8);
  settings.add_unless("train.bert.hidden", bert.hidden, 256);
  settings.add_unless("train.bert.feed_forward", bert.feed_forward, 512);
  settings.add_unless("train.bert.lowercase", bert.lowercase, true);
  if (bert.vocabulary.empty()) {
    settings.add_unless("train.bert.vocabulary_size", bert.vocabulary_size, 30522);
  }
}

void add_model(const engine::TrainConfig& train, SettingsText& settings) {
  // Only the file's name, since a library may move.
  const std::string model = train.model.text();
  settings.add("train.model", model.substr(model.rfind('/') + 1));
  if (!train.options.empty()) settings.add("train.options", train.options);
  if (train.model.kind == engine::ModelKind::mlp) settings.add("train.hidden", train.hidden);
  if (train.model.kind == engine::ModelKind::bert) {
    add_bert(train.bert, settings);
  } else {
    settings.add("train.classes", train.classes);
  }
}

void add_optimizer(const engine::OptimizerConfig& optimizer, SettingsText& settings) {
  settings.add("train.optimizer.type", optimizer.type);
  settings.add("train.optimizer.lr", optimizer.lr);
  settings.add("train.optimizer.weight_decay", optimizer.weight_decay);
  if (optimizer.type == engine::OptimizerType::sgd) {
    settings.add("train.optimizer.momentum", optimizer.momentum);
    return;
  }
  settings.add("train.optimizer.beta1", optimizer.beta1);
  settings.add("train.optimizer.beta2", optimizer.beta2);
  settings.add("train.optimizer.eps", optimizer.eps);
}

void add_schedule(const engine::ScheduleConfig& schedule, SettingsText& settings) {
  settings.add_unless("train.schedule.type", schedule.type, "constant");
  settings.add_unless("train.schedule.warmup", schedule.warmup, 0);
  settings.add_unless("train.schedule.steps", schedule.steps, 0);
  settings.add_unless("train.schedule.lag", schedule.lag, false);
  if (schedule.warmup != 0) {
    settings.add_unless("train.schedule.warmup_shape", schedule.warmup_shape, "linear");
    settings.add_unless("train.schedule.warmup_from", schedule.warmup_from, 0);
  }
  if (schedule.type != engine::ScheduleType::constant) {
    settings.add_unless("train.schedule.final_lr", schedule.final_lr, 0);
  }
}

void add_loss_scale(const engine::LossScaleConfig& scale, SettingsText& settings) {
  settings.add_unless("train.loss_scale.dynamic", scale.dynamic, true);
  settings.add_unless("train.loss_scale.initial", scale.initial, 65536);
  if (!scale.dynamic) return;
  settings.add_unless("train.loss_scale.window", scale.window, 1000);
  settings.add_unless("train.loss_scale.hysteresis", scale.hysteresis, 1);
  settings.add_unless("train.loss_scale.least", scale.least, 1);
}

void add_train(const engine::TrainConfig& train, SettingsText& settings) {
  add_model(train, settings);
  add_optimizer(train.optimizer, settings);
  add_schedule(train.schedule, settings);
  if (train.precision == engine::Precision::fp16) add_loss_scale(train.loss_scale, settings);
  settings.add("train.batch", train.batch);
  settings.add("train.seed", train.seed);
  settings.add("train.reproducible", train.reproducible);
  if (train.reproducible) settings.add("train.shards", train.shards);
  settings.add_unless("train.label", train.label, "");
  settings.add_unless("train.clip", train.clip, 0);
  settings.add_unless("train.precision", train.precision, "fp32");
  settings.add_unless("train.compression", train.compression, "none");
}

}  // namespace

std::map<std::string, std::string> result_settings(const JobSpec& job) {
  SettingsText settings;
  if (job.train) add_train(*job.train, settings);
  if (job.stepping) {
    settings.add("reproducible", job.stepping->reproducible);
    if (job.stepping->reproducible) settings.add("shards", job.stepping->shards);
  }
  // The number of threads decides the order of sums.
  if (job.train ? job.train->reproducible : job.stepping && job.stepping->reproducible) {
    settings.add("cpus", job.roles.front().cpus);
  }
  return std::move(settings.by_key);
}

}  // namespace sgang::spec
