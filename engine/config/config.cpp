#include "engine/config/config.h"

#include "base/json.h"

namespace sgang::engine {

SGANG_JSON_FIELDS(OptimizerConfig, type, lr, momentum, beta1, beta2, eps, weight_decay)
SGANG_JSON_FIELDS(TrainConfig, model, hidden, classes, data, epochs, steps, batch, optimizer,
                  strategy, compression, seed, reproducible, shards, evaluate_every)
SGANG_JSON_FIELDS(CheckpointConfig, dir, every_steps, every_seconds, keep)
SGANG_JSON_FIELDS(Config, train, checkpoint, settings, accept_changes, owner, threads, needs_rdma)

std::string encode_config(const Config& config) { return dump_json(config); }
Config decode_config(std::string_view text) { return parse_json(text).get<Config>(); }

}  // namespace sgang::engine
