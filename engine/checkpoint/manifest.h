#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"

namespace sgang::checkpoint {

// The latest. A checkpoint is written in the oldest format that can hold it.
inline constexpr int format_version = 3;
// Tensors of the model are named "weights/NAME"; the optimizer's are "SLOT/NAME".
inline constexpr std::string_view weights_prefix = "weights/";
// Among a manifest's files, the one that tells an export how to arrange the weights. See
// export.cpp.
inline constexpr const char* export_plan_file = "sgang-export.json";

// What was stored is not what was written.
class Damaged : public Error {
 public:
  using Error::Error;
};

// When in its step a checkpoint was taken. Rank 0 writes the first two alone, while a program is
// away from its loop, and a regular one of the same step may follow them.
enum class Phase : uint8_t { in_step, after_step, regular };

// Orders checkpoints from oldest to newest.
struct Id {
  uint64_t incarnation = 0;
  uint64_t generation = 0;
  uint64_t step = 0;
  Phase phase = Phase::regular;

  auto operator<=>(const Id&) const = default;
  // The name of its directory.
  std::string name() const;
  static std::optional<Id> parse(std::string_view name);
};

// Everything but tensors that a step changes.
struct Progress {
  uint64_t step = 0;
  uint64_t epoch = 0;
  uint64_t offset = 0;   // samples of this epoch already used
  uint64_t updates = 0;  // made by the present optimizer
  double loss_scale = 1;
  uint64_t skipped = 0;    // steps whose gradient overflowed
  uint64_t steady = 0;     // steps since the last of them, or since the scale rose
  uint64_t overflows = 0;  // since the scale last rose

  bool operator==(const Progress&) const = default;
};

struct Tensor {
  std::string name;
  std::vector<uint64_t> shape;

  uint64_t count() const;
  bool operator==(const Tensor&) const = default;
};

// A tensor of any type that is stored as it is, in a file that checkpoints share for as long as its
// content stays the same.
struct Frozen {
  Tensor tensor;
  std::string type;  // as safetensors names it
  uint64_t bytes = 0;
  std::string fingerprint;
  std::string file;  // empty for a small one, whose content is in `hex`
  uint64_t offset = 0;
  std::string hex;

  bool operator==(const Frozen&) const = default;
};

struct Shard {
  uint64_t bytes = 0;
  uint64_t checksum = 0;  // XXH3-64 of the file

  static std::string file_name(size_t index);
  bool operator==(const Shard&) const = default;
};

// A file of rescued state, which one rank's agent has written. See parts.h.
struct Part {
  std::string file;
  uint64_t bytes = 0;
  uint64_t checksum = 0;  // XXH3-64 of the file

  bool operator==(const Part&) const = default;
};

using Settings = std::map<std::string, std::string>;

struct Manifest {
  int64_t created_ms = 0;
  Progress progress;
  Settings settings;
  std::vector<Tensor> tensors;  // all fp32
  std::vector<Shard> shards;
  std::map<std::string, std::string> files;  // what an export needs beside the weights, by name
  std::vector<Frozen> frozen;
  std::map<std::string, std::string> aliases;  // further names of tied weights, and their first
  std::vector<Part> parts;                     // a checkpoint that has any has no shards

  // With the frozen ones.
  std::vector<Tensor> all_tensors() const;
  bool operator==(const Manifest&) const = default;
};

std::string encode_manifest(const Manifest& manifest);
// Throws Damaged, or InputError for the format of a later release.
Manifest decode_manifest(std::string_view text);

}  // namespace sgang::checkpoint
