#pragma once

#include <functional>
#include <span>

#include "base/file.h"
#include "engine/checkpoint/manifest.h"

namespace sgang::checkpoint {

// A run of a tensor's values, in row-major order, starting at element `first`.
struct Slice {
  Tensor tensor;
  uint64_t first = 0;
  std::span<float> values;
};

// Writes a safetensors file and syncs it. A whole tensor keeps its shape. A part of one is flat,
// and the metadata gives its first element under the tensor's name.
Shard write_safetensors(const fs::path& path, std::span<const Slice> slices);

// An entry of a safetensors file, of any type.
struct Stored {
  Tensor tensor;
  std::string type;
  std::string_view bytes;
  std::optional<uint64_t> first;  // for a part of a tensor
};
Shard write_safetensors(const fs::path& path, std::span<const Stored> entries);

// The part of a run that is wanted: where it goes, and how many values come before it.
struct Wanted {
  std::span<float> into;
  uint64_t skip = 0;
};
// Told of each run in a shard, before any values are read.
using Placer = std::function<Wanted(const std::string& tensor, uint64_t first, uint64_t count)>;

// Whether a shard that holds nothing wanted is read and checked all the same.
enum class Reading : uint8_t { everything, what_is_wanted };

// Throws Damaged unless the file is what `expected` says, by which time values may have been
// placed.
void read_shard(const fs::path& path, const Shard& expected, const Placer& place,
                Reading reading = Reading::everything);

}  // namespace sgang::checkpoint
