#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace sgang::engine {

// The engine reads its Config, as JSON, from this variable.
inline constexpr const char* config_variable = "SGANG_ENGINE_CONFIG";

struct OptimizerConfig {
  std::string type = "adam";
  double lr = 0.001;
  double momentum = 0;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
};

// The job file's `train` section.
struct TrainConfig {
  std::string model = "mlp";
  std::vector<uint64_t> hidden = {500};
  uint64_t classes = 10;
  std::string data;
  uint64_t epochs = 1;
  uint64_t steps = 0;  // decides the length when it is not 0
  uint64_t batch = 128;
  OptimizerConfig optimizer;
  std::string strategy = "allreduce";
  std::string compression = "none";
  uint64_t seed = 1;
  bool reproducible = false;
  uint64_t shards = 8;
  uint64_t evaluate_every = 0;  // steps; 0 for the end of each epoch
};

// The job file's `checkpoint` section.
struct CheckpointConfig {
  std::string dir;
  uint64_t every_steps = 0;  // decides the interval when it is not 0
  uint64_t every_seconds = 600;
  uint64_t keep = 3;
};

struct Config {
  TrainConfig train;
  CheckpointConfig checkpoint;
  // The settings that affect the result, by their names in the job file. A checkpoint holds them.
  std::map<std::string, std::string> settings;
  bool accept_changes = false;  // resume from a checkpoint whose settings differ
  std::string owner;            // recorded in the claim on the checkpoint directory
  int threads = 1;
  bool needs_rdma = false;  // TCP between nodes is an error
};

std::string encode_config(const Config& config);
Config decode_config(std::string_view text);

}  // namespace sgang::engine
