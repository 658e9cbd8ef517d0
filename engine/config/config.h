#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/enum_names.h"

namespace sgang::engine {

// The engine reads its Config, as JSON, from this variable.
inline constexpr const char* config_variable = "SGANG_ENGINE_CONFIG";

enum class OptimizerType : uint8_t { adam, adamw, sgd };
SGANG_ENUM_NAMES(OptimizerType, "adam", "adamw", "sgd")

enum class ScheduleType : uint8_t { constant, linear, cosine };
SGANG_ENUM_NAMES(ScheduleType, "constant", "linear", "cosine")

enum class WarmupShape : uint8_t { linear, log };
SGANG_ENUM_NAMES(WarmupShape, "linear", "log")

enum class Precision : uint8_t { fp32, bf16, fp16 };
SGANG_ENUM_NAMES(Precision, "fp32", "bf16", "fp16")

// The back end that carries a job's collectives.
enum class Collectives : uint8_t { automatic, ucx, nccl, mpi };
SGANG_ENUM_NAMES(Collectives, "auto", "ucx", "nccl", "mpi")
// Tells a rank, unless it is auto. It is no part of the Config, which not every program gets.
inline constexpr const char* collectives_variable = "SGANG_COLLECTIVES";

// The type in which gradients travel.
enum class Compression : uint8_t { none, fp16, bf16 };
SGANG_ENUM_NAMES(Compression, "none", "fp16", "bf16")

enum class StrategyKind : uint8_t { allreduce, ps, zero1, zero2, zero3 };
SGANG_ENUM_NAMES(StrategyKind, "allreduce", "ps", "zero1", "zero2", "zero3")

constexpr bool is_zero(StrategyKind strategy) {
  using enum StrategyKind;
  return strategy == zero1 || strategy == zero2 || strategy == zero3;
}

enum class ModelKind : uint8_t { mlp, cnn, bert, library };
SGANG_ENUM_NAMES(ModelKind, "mlp", "cnn", "bert", "")

// A built-in model, or the user's own in a shared library.
struct ModelChoice {
  ModelKind kind = ModelKind::mlp;
  std::string library;  // its path; empty for a built-in model

  // Any text that is not the name of a built-in model is a library's path.
  static ModelChoice parse(const std::string& text);
  std::string text() const { return library.empty() ? std::string(enum_name(kind)) : library; }
};

struct OptimizerConfig {
  OptimizerType type = OptimizerType::adam;
  double lr = 0.001;
  double momentum = 0;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
};

// The learning rate rises from `warmup_from` to optimizer.lr, and then falls to `final_lr`.
struct ScheduleConfig {
  ScheduleType type = ScheduleType::constant;
  uint64_t warmup = 0;  // updates
  WarmupShape warmup_shape = WarmupShape::linear;
  double warmup_from = 0;
  double final_lr = 0;
  uint64_t steps = 0;  // where the fall ends; 0 for the job's last step
  bool lag = false;    // count as DeepSpeed does
};

// For fp16.
struct LossScaleConfig {
  bool dynamic = true;
  double initial = 65536;
  uint64_t window = 1000;   // steps without an overflow, after which it doubles
  uint64_t hysteresis = 1;  // overflows that it takes to halve it
  double least = 1;
};

// A token that stands for itself wherever the text spells it out.
struct AddedToken {
  std::string text;
  bool normalized = false;  // it is looked for after case and accents are folded
  bool special = true;
};

// What a pretrained model's tokenizer has beyond `lowercase`.
struct TokenizerConfig {
  std::vector<std::string> tokens;    // by id; empty to read or build the vocabulary
  size_t pieces = SIZE_MAX;           // the tokens from here on are never part of a word
  std::vector<AddedToken> added;      // beside the five special tokens, or in their place
  std::optional<bool> strip_accents;  // by default, as `lowercase`
  bool split_ideographs = true;
};

struct BertConfig {
  // A Hugging Face folder. Its files then decide the sizes, the vocabulary and `lowercase`.
  std::string pretrained;
  uint64_t layers = 6;
  uint64_t heads = 8;
  uint64_t hidden = 256;
  uint64_t feed_forward = 512;
  uint64_t sequence = 128;  // tokens in a sample, with [CLS] and [SEP]
  double dropout = 0.1;
  bool pretrained_dropout = false;  // `pretrained` decides it
  double mask = 0.15;
  std::string vocabulary;            // a vocab.txt; empty to build one from the text
  uint64_t vocabulary_size = 30522;  // the most that is built
  bool lowercase = true;

  // Only `pretrained` changes these.
  uint64_t embeddings = 0;   // at least one for each token
  uint64_t positions = 512;  // at least `sequence`
  uint64_t kinds = 2;
  double epsilon = 1e-12;
  TokenizerConfig tokenizer;
};

// For `strategy: ps`.
struct ServersConfig {
  bool async = false;
  uint64_t grads_to_wait = 0;  // synchronous: the parts of a batch; 0 for one for each worker
  uint64_t staleness = 8;      // asynchronous: the most versions that a gradient may be behind
  bool scale_lr = false;       // asynchronous: divide the learning rate by the staleness
};

// The role whose replicas are parameter servers.
inline constexpr std::string_view server_role = "ps";
// By a rank's name, such as "ps-0".
inline bool is_server(std::string_view rank) {
  return rank.substr(0, rank.rfind('-')) == server_role;
}

// The job file's `train` section.
struct TrainConfig {
  ModelChoice model;
  std::map<std::string, std::string> options;  // for a shared library
  std::vector<uint64_t> hidden = {500};
  BertConfig bert;
  uint64_t classes = 10;
  std::string data;
  std::string test_data;  // empty for what `data` holds
  std::string label;      // the column of a CSV file; empty for the default
  // The columns that are no inputs. If it is given, none is guessed.
  std::optional<std::vector<std::string>> ignore;
  bool literal = false;  // a table's columns, rows and classes stand as they are written
  uint64_t epochs = 1;
  uint64_t steps = 0;  // decides the length when it is not 0
  uint64_t batch = 128;
  uint64_t micro_batch = 0;  // the most samples in one pass of the model; 0 for no limit
  OptimizerConfig optimizer;
  ScheduleConfig schedule;
  double clip = 0;  // the largest norm of the whole gradient; 0 for no limit
  Precision precision = Precision::fp32;
  LossScaleConfig loss_scale;
  StrategyKind strategy = StrategyKind::allreduce;
  bool offload = false;  // ZeRO on a GPU keeps the optimizer on the host
  ServersConfig ps;
  Compression compression = Compression::none;
  uint64_t seed = 1;
  bool reproducible = false;
  uint64_t shards = 8;
  uint64_t evaluate_every = 0;  // steps; 0 for the end of each epoch

  double first_loss_scale() const { return precision == Precision::fp16 ? loss_scale.initial : 1; }
  bool has_own_model() const { return model.kind == ModelKind::library; }
};

// The job file's `checkpoint` section.
struct CheckpointConfig {
  std::string dir;
  uint64_t every_steps = 0;  // decides the interval when it is not 0
  uint64_t every_seconds = 600;
  uint64_t keep = 3;
};

// Of Config::files, those that say what the model's numbers stand for, one on a line.
inline constexpr const char* vocabulary_file = "vocab.txt";
inline constexpr const char* classes_file = "classes.txt";

struct Config {
  TrainConfig train;
  CheckpointConfig checkpoint;
  // The settings that affect the result, by their names in the job file. A checkpoint holds them.
  std::map<std::string, std::string> settings;
  // What an export needs beside the weights, by file name. The engine fills it in.
  std::map<std::string, std::string> files;
  bool accept_changes = false;  // resume from a checkpoint whose settings differ
  std::string owner;            // recorded in the claim on the checkpoint directory
  int threads = 1;
  bool gpu = false;         // this rank computes on one
  bool needs_rdma = false;  // TCP between nodes is an error
};

std::string encode_config(const Config& config);
Config decode_config(std::string_view text);

}  // namespace sgang::engine
