#pragma once

// The launcher stores these sections with each job, so their fields' names must not change.

#include "base/json.h"
#include "engine/config/config.h"

namespace sgang::engine {

inline void to_json(Json& json, const ModelChoice& model) { json = model.text(); }
inline void from_json(const Json& json, ModelChoice& model) {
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

}  // namespace sgang::engine
