#include "engine/config/config.h"

#include "base/json.h"

namespace sgang::engine {

ModelChoice ModelChoice::parse(const std::string& text) {
  if (const auto built_in = find_enum<ModelKind>(text)) return {*built_in};
  return {ModelKind::library, text};
}

static void to_json(Json& json, const ModelChoice& model) { json = model.text(); }
static void from_json(const Json& json, ModelChoice& model) {
  model = ModelChoice::parse(json.get<std::string>());
}

SGANG_JSON_FIELDS(OptimizerConfig, type, lr, momentum, beta1, beta2, eps, weight_decay)
SGANG_JSON_FIELDS(ScheduleConfig, type, warmup, warmup_shape, warmup_from, final_lr, steps, lag)
SGANG_JSON_FIELDS(LossScaleConfig, dynamic, initial, window, hysteresis, least)
SGANG_JSON_FIELDS(BertConfig, pretrained, layers, heads, hidden, feed_forward, sequence, dropout,
                  mask, vocabulary, vocabulary_size, lowercase, pretrained_dropout)
SGANG_JSON_FIELDS(ServersConfig, async, grads_to_wait, staleness, scale_lr)
SGANG_JSON_FIELDS(TrainConfig, model, options, hidden, bert, classes, data, test_data, label,
                  ignore, literal, epochs, steps, batch, micro_batch, optimizer, schedule, clip,
                  precision, loss_scale, strategy, offload, ps, compression, seed, reproducible,
                  shards, evaluate_every)
SGANG_JSON_FIELDS(CheckpointConfig, dir, every_steps, every_seconds, keep)
SGANG_JSON_FIELDS(Config, train, checkpoint, settings, accept_changes, owner, threads, gpu,
                  needs_rdma)

std::string encode_config(const Config& config) { return dump_json(config); }
Config decode_config(std::string_view text) { return parse_json(text).get<Config>(); }

}  // namespace sgang::engine
