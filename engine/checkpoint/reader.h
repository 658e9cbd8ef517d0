#pragma once

#include "engine/checkpoint/directory.h"
#include "engine/checkpoint/shard.h"

namespace sgang::checkpoint {

// Fills those of `targets`, each of another tensor, that the checkpoint has.
// Throws Damaged unless the shards are intact and hold each value of each tensor exactly once.
void read_tensors(const fs::path& checkpoint, const Manifest& manifest,
                  std::span<const Slice> targets, Reading reading = Reading::everything);

// Calls `use` on the last of these checkpoints, and on older ones for as long as it throws
// Damaged, with a warning for each. False if there are none; InputError if all are damaged.
bool use_newest(const std::vector<Entry>& entries,
                const std::function<void(const Entry&, const Manifest&)>& use,
                const std::function<Manifest(const fs::path&)>& read = read_manifest);

// A line for each setting that differs.
std::vector<std::string> changed_settings(const Settings& stored, const Settings& wanted);
// Throw InputError, naming each difference.
void require_same_settings(const fs::path& checkpoint, const Settings& stored,
                           const Settings& wanted);
void require_same_weights(const fs::path& checkpoint, const std::vector<Tensor>& stored,
                          const std::vector<Tensor>& wanted);

// Throws InputError for a checkpoint of rescued state, from which only its script can go on.
void require_shards(const fs::path& checkpoint, const Manifest& manifest);

// Reads all of it. Throws Damaged.
void verify(const fs::path& checkpoint);

}  // namespace sgang::checkpoint
